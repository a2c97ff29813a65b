"""Build an encoder and a decoder of a camera and a vector from the layers, and train them."""

import argparse
from pathlib import Path

import torch
from einops import rearrange
from PIL import Image
from torch import nn

import worldnets as wn

FRAME, CODE = (3, 32, 32), 16
STYLE = {"norm_layer": wn.LayerNorm, "activation": nn.SiLU}


def discs(*lead):
    """A disc at a random place in each `camera` frame, and its `colour`."""
    centre, colour = 6 + 20 * torch.rand(*lead, 2, 1, 1), torch.rand(*lead, 3)
    pixels = torch.stack(torch.meshgrid(torch.arange(32), torch.arange(32), indexing="ij"))
    is_inside = (pixels - centre).norm(dim=-3, keepdim=True) < 6
    return {"camera": colour[..., None, None] * is_inside, "colour": colour}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.cnn = wn.CNN(3, [16, 32, 32], kernel_size=4, stride=2, padding=1, activation=nn.ELU)
        wn.per_layer_ortho_init_weights(self.cnn, gain=2**0.5)
        self.camera = wn.MLP(self.cnn.output_shape(FRAME), None, [96], flatten_dim=-3, **STYLE)
        self.colour = nn.Sequential(*wn.miniblock(3, 32, nn.Linear, **STYLE))
        self.join = nn.Linear(96 + 32, CODE)

    def forward(self, camera, colour):
        return self.join(torch.cat((self.camera(self.cnn(camera)), self.colour(colour)), -1))


class Decoder(nn.Module):
    def __init__(self, cnn):
        super().__init__()
        grid = torch.Size(cnn.output_shape(FRAME))
        widen = wn.MLP(CODE, grid.numel(), [128], **STYLE)
        self.camera = nn.Sequential(widen, nn.Unflatten(1, grid), wn.DeCNN.mirror(cnn, FRAME))
        self.colour = wn.MLP(CODE, 3, [32], **STYLE)

    def forward(self, code):
        return {
            "camera": wn.cnn_forward(self.camera, code, CODE, FRAME),
            "colour": self.colour(code),
        }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--out", type=Path, default=Path("outputs/reconstructions.png"))
    args = parser.parse_args(argv)
    torch.manual_seed(0)

    encoder = Encoder()
    decoder = Decoder(encoder.cnn)
    print(wn.summary(encoder, *discs(1).values(), depth=2))
    print(wn.summary(decoder, input_size=(1, CODE), depth=2))

    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-3)
    for _ in range(args.steps):
        obs = discs(4, 4)  # any leading dimensions
        errors = {key: (x - obs[key]).square().mean() for key, x in decoder(encoder(**obs)).items()}
        optimizer.zero_grad()
        (10 * errors["camera"] + errors["colour"]).backward()
        optimizer.step()

    obs = discs(128)
    with torch.no_grad():
        guess = decoder(encoder(**obs))
    for key, x in obs.items():
        ratio = (guess[key] - x).square().mean() / x.var(0).mean()
        print(f"{key}: the error over the mean's is {ratio:.3f}")
    rows = torch.stack((obs["camera"], guess["camera"]))[:, :12].clamp(0, 1)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(rearrange(255 * rows, "r n c h w -> (r h) (n w) c").byte().numpy()).save(
        args.out
    )


if __name__ == "__main__":
    main()
