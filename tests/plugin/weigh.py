"""`fairseq-hydra-train`, printing the bytes of trained weights and Adam state that a rank holds."""

from fairseq_cli import hydra_train

from w2v_plugin.run.loop import Run


def held(tensors):
    return sum(getattr(x, "_local_tensor", x).untyped_storage().nbytes() for x in tensors)


def weigh(run, validate=Run.validate):
    weights = [weight for weight in run.objective.model.parameters() if weight.requires_grad]
    states = run.step.optimizer.inner.state.values()
    moments = [state[key] for state in states for key in ("exp_avg", "exp_avg_sq")]
    print(f"holds {held(weights)} of weights and {held(moments)} of state\n", end="", flush=True)
    return validate(run)


if __name__ == "__main__":
    Run.validate = weigh
    hydra_train.cli_main()
