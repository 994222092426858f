"""Run by torchrun for test_distributed.py: several commands in a row, so that starting up is paid once."""

import json
import os
import signal
import sys
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import pytest
from support import run_before_step, run_cli

import dgseg
from dgseg.modelfile.tensors import write_tensors
from dgseg.training.loop import TrainingLoop


def wrap_with_state_dump(name, run=TrainingLoop.run):
    """Write this rank's weights and method state next to the plan after its last step."""

    def run_and_dump(loop, *arguments):
        run(loop, *arguments)
        write_tensors(plan.with_name(name), loop.trainer.network.state_dict() | loop.trainer.method_state, {})

    return run_and_dump


def evaluate_model(model, data, _log):
    dgseg.evaluate(model, data)


plan = Path(sys.argv[1])
rank, outcomes = int(os.environ["RANK"]), {}
for name, arguments in json.loads(plan.read_text()).items():
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(StringIO()) as output:
        if name == "signalled" and rank == 1:
            run_before_step(patch, 0, lambda: signal.raise_signal(signal.SIGTERM))
        if name == "scoring callback":
            callbacks = [partial(evaluate_model, *arguments.pop().split("|"))]
            patch.setattr(dgseg, "train", partial(dgseg.train, callbacks=callbacks), raising=False)
        patch.setattr(TrainingLoop, "run", wrap_with_state_dump(f"{name}-{rank}.state"))
        outcomes[name] = [run_cli(*arguments), output.getvalue()]
plan.with_name(f"{rank}.json").write_text(json.dumps(outcomes))
