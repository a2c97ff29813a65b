"""DreamerV3's first step in plain NumPy, on arrays in the official layout, for any options.

An array that `params` lacks is drawn at random, so one call also makes a checkpoint.
"""

import numpy as np

ACTIVATIONS = {
    "silu": lambda x: x * sigmoid(x),
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "tanh": np.tanh,
}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class Oracle:
    def __init__(self, agent, params):
        self.agent, self.params, self.random = agent, params, np.random.default_rng(0)
        self.rssm = agent["dyn"]["rssm"]

    def array(self, name, *shape, scale=0.3):
        drawn = (scale * self.random.normal(size=shape)).astype(np.float32)
        return self.params.setdefault(name, drawn).astype(float)

    def linear(self, name, x, width):
        kernel = self.array(f"{name}/kernel", len(x), width, scale=len(x) ** -0.5)
        return x @ kernel + self.array(f"{name}/bias", width)

    def blocks(self, name, x, width, count):
        kernel = self.array(f"{name}/kernel", count, len(x) // count, width // count)
        parts = [part @ matrix for part, matrix in zip(np.split(x, count), kernel, strict=True)]
        return np.concatenate(parts) + self.array(f"{name}/bias", width)

    def conv(self, name, x, width, size):
        kernel = self.array(f"{name}/kernel", size, size, x.shape[-1], width, scale=0.3 / size)
        padded = np.pad(x, [(size // 2,) * 2] * 2 + [(0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (0, 1))
        return np.einsum("hwcij,ijco->hwo", windows, kernel) + self.array(f"{name}/bias", width)

    def finish(self, name, x, options):
        if options["norm"] == "rms":
            scale = self.array(f"{name}/scale", x.shape[-1], scale=1)
            x = x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-4) * scale
        return ACTIVATIONS[options["act"]](x)

    def stack(self, prefix, x, width, count, options):
        for i in range(count):
            x = self.finish(f"{prefix}{i}norm", self.linear(f"{prefix}{i}", x, width), options)
        return x

    def mlp(self, name, x, options):
        for i in range(options["layers"]):
            x = self.linear(f"{name}/mlp/linear{i}", x, options["units"])
            x = self.finish(f"{name}/mlp/norm{i}", x, options)
        return x

    def encode(self, obs):
        options = self.agent["enc"]["simple"]
        x = np.append(obs["proprio"], obs["speed"])
        x = np.append(np.sign(x) * np.log1p(abs(x)), np.eye(4)[obs["tool"]])
        vector = self.stack("enc/mlp", x, options["units"], options["layers"], options)
        x = np.concatenate([obs["image"], obs["wrist"]], -1) / 255 - 0.5
        for i, mult in enumerate(options["mults"]):
            x = self.conv(f"enc/cnn{i}", x, options["depth"] * mult, options["kernel"])
            x = np.max([x[i::2, j::2] for i in (0, 1) for j in (0, 1)], 0)
            x = self.finish(f"enc/cnn{i}norm", x, options)
        return np.append(vector, x)

    def core(self):
        """From the zero state, with the zero action."""
        r, inputs = self.rssm, []
        for i, width in enumerate((r["deter"], r["stoch"] * r["classes"], 5)):
            x = self.linear(f"dyn/dynin{i}", np.zeros(width), r["hidden"])
            inputs.append(self.finish(f"dyn/dynin{i}norm", x, r))
        x = np.tile(np.concatenate([np.zeros(r["deter"] // r["blocks"]), *inputs]), r["blocks"])
        for i in range(r["dynlayers"]):
            x = self.blocks(f"dyn/dynhid{i}", x, r["deter"], r["blocks"])
            x = self.finish(f"dyn/dynhid{i}norm", x, r)
        gates = self.blocks("dyn/dyngru", x, 3 * r["deter"], r["blocks"])
        reset, candidate, update = gates.reshape(r["blocks"], 3, -1).swapaxes(0, 1)
        return (sigmoid(update - 1) * np.tanh(sigmoid(reset) * candidate)).ravel()

    def logits(self, name, x, layers):
        r = self.rssm
        x = self.stack(f"dyn/{name}", x, r["hidden"], layers, r)
        return self.linear(f"dyn/{name}logit", x, r["stoch"] * r["classes"]).reshape(r["stoch"], -1)

    def decode_images(self, deter, stoch):
        options = self.agent["dec"]["simple"]
        *widths, last = (options["depth"] * mult for mult in options["mults"])
        grid = (48 >> len(options["mults"]), 64 >> len(options["mults"]))
        size, count = grid[0] * grid[1] * last, options["bspace"]
        if count:
            parts = self.blocks("dec/sp0", deter, size, count).reshape(count, *grid, -1)
            x = self.linear("dec/sp1", stoch, 2 * options["units"])
            x = self.linear("dec/sp2", self.finish("dec/sp1norm", x, options), size)
            x = np.concatenate(parts, -1) + x.reshape(*grid, -1)
        else:
            x = self.linear("dec/space", np.append(stoch, deter), size).reshape(*grid, -1)
        x = self.finish("dec/spnorm" if count else "dec/spacenorm", x, options)
        for i, width in reversed(list(enumerate(widths))):
            x = self.conv(f"dec/conv{i}", x.repeat(2, 0).repeat(2, 1), width, options["kernel"])
            x = self.finish(f"dec/conv{i}norm", x, options)
        return sigmoid(self.conv("dec/imgout", x.repeat(2, 0).repeat(2, 1), 4, options["kernel"]))

    def __call__(self, obs):
        agent, deter = self.agent, self.core()
        posterior = self.logits("obs", np.append(deter, self.encode(obs)), self.rssm["obslayers"])
        stoch = np.eye(self.rssm["classes"])[posterior.argmax(-1)].ravel()
        features = np.append(deter, stoch)
        vector = self.mlp("dec", np.append(stoch, deter), agent["dec"]["simple"])
        sections = {"rew": "rewhead", "con": "conhead", "val": "value", "pol": "policy"}
        hidden = {name: self.mlp(name, features, agent[key]) for name, key in sections.items()}
        keys = {"proprio/pred": 5, "speed/pred": 1, "tool/logits": 4}
        actions = {"grip/logits": 3, "move/mean": 2, "move/stddev": 2}
        return {
            "deter": deter,
            "posterior": posterior,
            "prior": self.logits("prior", deter, self.rssm["imglayers"]),
            "images": self.decode_images(deter, stoch),
            "vectors": np.concatenate([self.linear(f"dec/vec/{k}", vector, keys[k]) for k in keys]),
            "reward": self.linear("rew/head/logits", hidden["rew"], agent["rewhead"]["bins"]),
            "continue": self.linear("con/head/logit", hidden["con"], 1)[0],
            "value": self.linear("val/head/logits", hidden["val"], agent["value"]["bins"]),
            "policy": np.concatenate(
                [self.linear(f"pol/head/{k}", hidden["pol"], n) for k, n in actions.items()]
            ),
        }
