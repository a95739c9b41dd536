"""A history: a few runs, and what people and machines do to them. Its seed decides everything.

Each job is the real `train`. `job.py` follows its steps, `truth.py` keeps the true history and watches the disk, and
`promises.py` judges how it ended. At the end the faults are lifted, and the last run must finish.
"""

import itertools
import random
import shutil
from dataclasses import replace

import jax

from longstride.trainer.checkpoint.locate import copies_of, locate
from longstride.trainer.checkpoint.tiers import set_pinned
from support.whole_runs import configs, promises
from support.whole_runs.corpus import LETTERS
from support.whole_runs.free_keys import NEEDS, free_keys
from support.whole_runs.job import KILLED, Job, Plan
from support.whole_runs.truth import LASTING, PASSING, Run

_FEATURES = {
    "checkpoint.every": 0.9,
    "checkpoint.keep": 0.7,
    "checkpoint.keep_every": 0.6,
    "checkpoint.local.every": 0.45,
    "checkpoint.archive.every": 0.4,
    "checkpoint.archive.keep": 0.3,
    "divergence.rewind": 0.8,
    "divergence.patience": 0.8,
    "divergence.replay_every": 0.4,
    "train.max_skipped_steps": 0.4,
    "eval.every": 0.2,
    "log.tensorboard": 0.15,
    "log.wandb.mode": 0.15,
    "log.mlflow.uri": 0.15,
}
"""The keys that matter most, with the chance that a history sets each from its start."""


class History:
    def __init__(self, player, seed):
        self.host, self.corpus, self.counts, self.home = player.host, player.corpus, player.counts, player.home / "now"
        self.trackers, self.dice, self.story = player.trackers, random.Random(seed), []
        values = {"data.sources": self.corpus.sources("first", "second"), "data.seq_len": "8", "optimizer.lr": "0.01"}
        values |= {"run.dir": str(self.home / "run-1"), "train.length": f"{self.dice.randint(8, 24)} steps"}
        self.run = Run(values, self.home / "run-1")
        self.runs, self.last_job = [self.run], None

    def play(self):
        dice = self.dice
        self.story.append(f"run-1 has train.length={self.run.values['train.length']}")
        self.change(*(key for key, chance in _FEATURES.items() if dice.random() < chance))
        actions = {self.change_freely: 10, self.plant_bad_data: 4, self.branch: 3, self.alter: 2, self.lengthen: 1}
        actions |= {self.lose_pieces: 1, self.lose_folder: 1, self.pin: 1, self.turn_to_parent: 1, self.turn_off: 2}
        actions |= {self.take_down: 5}
        if dice.random() < 0.3:
            self.plant_bad_data()
        for _ in range(dice.randint(2, 4)):
            job = self.start(self.draw_plan())
            if job.rewind is not None and job.has_gone_back and job.heard["rewound"] and job.code in (KILLED, 75):
                again = self.draw_plan()
                job = self.start(replace(again, flags=job.plan.flags, is_requeued=True))
            if job.ending == "done" and dice.random() < 0.8:
                self.lengthen()
            for action in dice.choices(list(actions), list(actions.values()), k=dice.randint(0, 2)):
                if self.run.has_begun and self.run.logged_after is not None:
                    action()
        self.finish()
        self.counts["histories"] += 1

    def change_every_key(self):
        """A few at each start, and each time from the same config, since some exclude each other."""
        self._set("train.length", "1000 steps")
        plain, keys = dict(self.run.values), list(free_keys())
        starts = len(keys) // 7
        self.start(Plan({"stop_at": 1}))
        left_over = ([key] for key in keys if not self.counts[f"key {key}"])
        for some in itertools.chain((keys[turn::starts] for turn in range(starts)), left_over):
            self.run.values = plain | {"run.dir": str(self.run.folder)}
            self.change(*some)
            assert self.start(Plan({"stop_at": self.run.tip.number + 2})).code == 0
        self.finish()

    # Jobs.

    def draw_plan(self):
        dice, run, config = self.dice, self.run, self.config()
        plan, soon = Plan(pace=dice.choice([1, 0.5, 0.15])), dice.randint(1, 9)
        match dice.choice(["kill", "kill", "kill", "kill", "kill", "stop", "stop", "signal", "file", "end"]):
            case "kill":
                moments = ["launch", "step", "step", "step", "save", "sealed"]
                moments += ["saved_locally"] * 4 * bool(config.checkpoint.local.dir)
                moments += ["archived"] * bool(config.checkpoint.archive.path) + ["rewound"] * bool(run.bad_data)
                moment = dice.choice(moments)
                times = {"launch": 1, "step": soon, "rewound": 1}.get(moment, dice.randint(1, 3))
                plan.kill = moment, times, dice.choice([0, dice.randint(0, 8), dice.randint(0, 50)])
            case "stop":
                plan.flags["stop_at"] = max(len(run.line) - 1, run.base) + soon
            case "signal":
                plan.signal_at = soon
            case "file":
                plan.stop_file_at = soon
        if config.divergence.replay_every and dice.random() < 0.4:
            plan.wrong_from = dice.randint(1, 8)
            plan.kill = ("wrong_results", 1, dice.randint(0, 12)) if dice.random() < 0.3 else plan.kill
        if run.kept() and dice.random() < 0.15:
            plan.flags["rewind"] = dice.choice([0, *(step.number for step in run.kept() if not step.is_wrong)])
        if dice.random() < 0.15:
            plan.no_room_at = dice.randint(1, 6)
        if config.log.wandb or config.log.mlflow:
            plan.tracker_is_down = dice.choice([None, None, True])
        if dice.random() < (0.85 if self.has_changed() else 0.05):
            plan.flags["accept_changes"] = True
        return plan

    def start(self, plan):
        run = self.run
        plan.flags |= run.flags if not run.has_begun or self.dice.random() < 0.3 else {}
        told = {key: value for key, value in (vars(plan) | plan.flags).items() if value is not None and key != "flags"}
        self.story.append(f"train {run.folder.name}: {', '.join(f'{key}={value}' for key, value in told.items())}")
        job = self.last_job = Job(self, run, self.config(), plan)
        for child in (other for other in self.runs if other.parent is run):
            child.is_orphan = True
        job.play()
        kept, said = [step.number for step in run.kept()], " ".join(job.message.split())
        self.story.append(f"  -> {job.code} at step {max(len(run.line) - 1, 0)}, with {kept} sealed. {said}")
        self.counts[f"exits: {job.code}"] += 1
        promises.check_exit(job)
        promises.check_kept(job)
        promises.check_records(job)
        promises.check_trackers(job)
        return job

    def finish(self):
        """The cause of a divergence is mended, and the run goes back to before it, as the manual says."""
        run = self.run
        self.story.append("The faults are lifted.")
        run.bad_data.clear()
        run.values.pop("run.time_limit", None)
        flags = {"accept_changes": True} if self.has_changed() or run.may_begin_anew else {}
        if run.beginning:
            run.values |= {key: value or "null" for key, value in zip(configs.BEGINNING, run.beginning, strict=True)}
        is_troubled = any(step.symptom or step.disease for step in run.line[run.base + 1 :])
        if is_troubled or run.lacks_its_pieces(self.config()):
            sound = [step.number for step in run.kept() if step.is_sound and not step.symptom]
            flags["rewind"] = max(sound, default=0)
        if run.has_begun and run.line:
            stage_start = run.base if run.flags.get("new_stage") else run.tip.recipe and run.tip.recipe.stage_start
            self._set("train.length", f"{run.tip.number - (stage_start or 0) + (8 if is_troubled else 3)} steps")
        job = self.start(Plan(flags))
        if job.code != 0 and run.is_orphan:
            return
        assert job.ending == "done", "the run cannot be finished"
        read = {source for step in run.line[1:] for source in step.settings[0][0]}
        if len(read) > 2 or any(run.jumps.values()) or self.dice.random() < 0.2:
            promises.check_trace(run, self.dice.choice("".join(LETTERS[source] for source in sorted(read))))

    # Changes of config.

    def config(self):
        return configs.load(self.run.values)

    def has_changed(self):
        settings = configs.settings_of(self.config())
        return any(step.settings != settings for step in self.run.line[max(self.run.base, 1) :])

    def change(self, *keys):
        """Gives each of these free keys another value, if it has one that fits the rest."""
        run, before = self.run, self.config()
        other = next((one.folder for one in self.runs if one is not run and one.kept()), self.home / "nowhere")
        names = {"home": self.home, "corpus": self.corpus.home, "devices": jax.local_device_count(), "other": other}
        for key in keys:
            needs = {k: v for start, more in NEEDS.items() if key.startswith(start) for k, v in more.items()}
            needs = {name: value.format(**names) for name, value in needs.items() if name not in run.values}
            for value in self.dice.sample(free_keys()[key], len(free_keys()[key])):
                more = needs | {key: value.format(**names)}
                if (after := configs.if_valid(run.values | more)) not in (None, before):
                    run.values, before = run.values | more, after
                    self.story.append(" ".join(f"{name}={value}" for name, value in more.items()))
                    self.counts[f"key {key}"] += 1
                    break
        if before.run.dir != str(run.folder):
            self._move(run, self.home / f"{run.folder.name}-moved")

    def _move(self, run, folder):
        run.sealed = {path.replace(f"{run.folder}/", f"{folder}/"): step for path, step in run.sealed.items()}
        run.folder, run.values["run.dir"] = run.folder.rename(folder), str(folder)

    def change_freely(self):
        mesh = [key for key in free_keys() if key.startswith(("mesh.", "run.", "model.init"))]
        self.change(*self.dice.sample(list(_FEATURES) + mesh, 2), *self.dice.sample(list(free_keys()), 2))

    def turn_off(self):
        start = self.dice.choice(["checkpoint.local", "checkpoint.archive", "divergence", "mesh", "eval", "log"])
        self.story.append(f"{start}=null")
        self.run.values = {key: value for key, value in self.run.values.items() if not key.startswith(start)}

    def alter(self):
        changes = [("optimizer.lr", "0.02"), ("data.sources", self.corpus.sources("first", "purged"))]
        self._set(*self.dice.choice(changes))

    def take_down(self):
        self.counts["takedowns"] += 1
        self._set(*self.dice.choice(self.corpus.takedowns()))

    def lengthen(self):
        self._set("train.length", f"{self.config().train.length.amount + self.dice.randint(3, 12)} steps")

    def _set(self, key, value):
        self.story.append(f"{key}={value}")
        self.run.values[key] = value

    # New runs.

    def branch(self):
        dice, parent = self.dice, self.run
        own = [step for step in parent.kept() if step.number > parent.base]
        sound = [step for step in own if all(one.is_sound for one in parent.line[: step.number + 1])]
        if not sound:
            return
        origin, kind = dice.choice(sound), dice.choice(["stage", "stage", "branch", "init_from"])
        name = str(parent.folder) if origin is parent.kept()[-1] else f"{parent.folder}@{origin.number}"
        folder = self.home / f"run-{len(self.runs) + 1}"
        run = self.run = Run(parent.values | {"run.dir": str(folder)}, folder, parent=parent)
        self.runs.append(run)
        self.story.append(f"{folder.name} begins at step {origin.number} of {parent.folder.name} ({kind})")
        self.counts[f"new runs: {kind}"] += 1
        length = dice.randint(4, 14)
        if kind == "init_from":
            self._set("model.init_from", name)
            run.initial_weights = origin.weights
        else:
            run.line, run.base, run.furthest = parent.branch(origin.number), origin.number, origin.position
            run.flags = {"branch_from": name, "new_stage": kind == "stage"}
            length += (origin.number - origin.recipe.stage_start) * (kind == "branch")
            run.values["data.seq_len"] = str(origin.settings[0][1])
        if kind == "stage" and dice.random() < 0.4:
            self._set("data.seq_len", "4")
        self._set("train.length", f"{length} steps")

    def turn_to_parent(self):
        """It is trained further, or deleted."""
        if (parent := self.run.parent) is None or not parent.folder.exists():
            return
        child = self.run
        if self.dice.random() < 0.5:
            self.story.append(f"{parent.folder.name} is deleted")
            shutil.rmtree(parent.folder)
            parent.sealed, child.is_orphan = {}, True
        else:
            self.run = parent
            self.lengthen()
            self.start(self.draw_plan())
            self.run = child

    # Mishaps, and a pin.

    def plant_bad_data(self):
        dice, run = self.dice, self.run
        kind, first = dice.choice(PASSING + LASTING), run.furthest + dice.randint(4, 10)
        positions = range(first, first + (dice.randint(1, 5) if kind in PASSING else 1))
        run.bad_data |= dict.fromkeys(positions, kind)
        self.story.append(f"batches {positions[0]} to {positions[-1]} are bad: {kind}")
        self.counts[f"bad data: {kind}"] += 1

    def lose_pieces(self):
        if self.run.local and self.run.kept():
            self.story.append("the hosts lose their local pieces")
            shutil.rmtree(self.run.local[1].pieces, ignore_errors=True)
            for run in [run for run in self.runs if run.local and run.local[1].pieces == self.run.local[1].pieces]:
                run.local, run.lost_place = None, run.local[1]

    def lose_folder(self):
        run, job = self.run, self.last_job
        archive = self.config().checkpoint.archive.path
        is_known = job.run is run and job.has_begun and job.config.run.dir == str(run.folder)
        if not (archive and is_known and job.config.checkpoint.archive.path == archive and run.kept(archive)):
            return
        if any(step.is_wrong for step in run.line) or run.has_stale_records:
            return
        self.story.append(f"{run.folder.name} is lost")
        self.counts["lost folders"] += 1
        shutil.rmtree(run.folder)
        run.sealed = {path: step for path, step in run.sealed.items() if not path.startswith(f"{run.folder}/")}
        run.excluded = frozenset()
        run.local, run.logged_after, run.failures, run.lost_before = None, None, 0, run.kept(archive)[-1].number

    def pin(self):
        if kept := self.run.kept():
            step = self.dice.choice(kept)
            self.story.append(f"step {step.number} is pinned")
            for folder in copies_of(locate(f"{self.run.folder}@{step.number}")):
                set_pinned(folder, True)
            step.is_pinned = True
