"""`python -m benchmarks.workers.training MODE ARGUMENT...` is `fairseq-hydra-train`, watched.

`clock` prints the time at the start of each update. `compile` ends once the update is compiled,
without running it, and prints the plan's estimate of its memory, and the seconds of the compilation
on the wall clock and of CPU time. `start` ends where the first update would begin.
"""

import json
import os
import sys
import time

from fairseq_cli import hydra_train

from w2v_plugin.run.loop import Run


def report(**result) -> None:
    print("\nresult:", json.dumps(result), flush=True)


def clock() -> None:
    marks, update = [], Run.update

    def timed(run, samples):
        marks.append([time.perf_counter(), time.thread_time()])
        return update(run, samples)

    Run.update = timed
    hydra_train.cli_main()
    report(clocks=marks)


def compile_only() -> None:
    from w2v_plugin.backends.xla import replay
    from w2v_plugin.train.memory import MemoryModel

    start = Run.start

    def watched_start(run):
        data = run.data.training.data
        (shape,) = data.shapes
        model = MemoryModel(run.step.network, run.step.settings)

        def compile_and_stop(*arguments, compile_graph=replay._compile):
            wall, cpu = time.perf_counter(), time.process_time()
            compile_graph(*arguments)
            seconds = time.perf_counter() - wall, time.process_time() - cpu
            estimate = model.estimate(shape, data.cache is not None)._asdict()
            report(shape=shape, estimate=estimate, compilation=seconds)
            os._exit(0)

        replay._compile = compile_and_stop
        start(run)

    Run.start = watched_start
    hydra_train.cli_main()


def start_only() -> None:
    def stop(*_):
        report()
        os._exit(0)

    Run.update = stop
    hydra_train.cli_main()


if __name__ == "__main__":
    {"clock": clock, "compile": compile_only, "start": start_only}[sys.argv.pop(1)]()
