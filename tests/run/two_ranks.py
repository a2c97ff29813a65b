"""Under torchrun: fit every model, resume one, and train an agent. Each rank saves its own."""

import sys

import torch

import worldnets as wn
from worldnets.run import cli, fit_command, journal, team, train_command


def main(briefly):
    torch.set_num_threads(1)
    sys.modules["tensorboard"] = None
    fit_command._write = train_command._write = lambda *_: None
    close, after_step = journal.Journal.close, journal.Journal.after_step

    def keep(self):
        name = f"{self.folder.path.name}.{self.team.rank}"
        torch.save(self.module.state_dict(), f"{name}.pt")
        torch.save(self.replay.sample(8, 2)["index"], f"{name}.windows")
        close(self)

    def run(text):
        given = vars(cli.make_parser().parse_args(text.split()))
        given |= {"changes": dict(given["changes"])} if "changes" in given else {}
        return (fit_command if given["command"] == "fit" else train_command).run(given, ranks)

    journal.Journal.close = keep
    with team.joined_team("cpu") as ranks:
        for name in wn.list_models():
            offline = "--set encoder=None encoder_layers=1 encoder_width=12 image_size=14"
            run(
                f"fit data {briefly} --model {name} --logdir {name} {offline * (name == 'dino_wm')}"
            )
        journal.Journal.after_step = lambda self, _: setattr(self, "_is_signalled", ranks.rank == 1)
        assert not run(f"fit data {briefly} --model dreamer_v3 --logdir resumed")
        journal.Journal.after_step = after_step
        run("fit --resume --logdir resumed")
        small = "--steps 160 --envs 2 --batch 2 --length 8 --episodes 1 --no-accelerate"
        run(f"train CartPole-v1 {small} --logdir agent")


if __name__ == "__main__":
    main(sys.argv[1])
