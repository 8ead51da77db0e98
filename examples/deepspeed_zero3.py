"""Fine-tune wav2vec 2.0 under DeepSpeed ZeRO-3, outside fairseq. See docs/api.md.

torchrun --nproc-per-node 2 examples/deepspeed_zero3.py MODEL DATA OUT.pt
"""

from __future__ import annotations

import argparse
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from w2v_plugin import Regularisation, load_model
from w2v_plugin.audio import reading
from w2v_plugin.ctc import ctc_loss

Clip = tuple[Path, list[str]]

REGULARISATION = Regularisation(
    mask_prob=0.5,
    mask_channel_prob=0.25,
    layerdrop=0.1,
    activation_dropout=0.1,
    checkpoint_activations=True,
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune wav2vec 2.0 under DeepSpeed ZeRO-3.")
    parser.add_argument("model", help="a checkpoint, a transformers folder or a hub name")
    parser.add_argument("data", type=Path, help="a folder written by `w2v prepare`")
    parser.add_argument("out", type=Path, help="the checkpoint to write")
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--clips", type=int, default=4, help="clips a rank in each update")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--bf16", action="store_true", help="compute in bfloat16")
    parser.add_argument("--no-regularisation", action="store_true", help="no masking or dropout")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this script with torchrun")
    if args.out.exists():
        parser.error(f"{args.out} exists; remove it or choose another name")
    return args


def read_clips(data: Path) -> list[Clip]:
    root, *rows = (data / "train.tsv").read_text(encoding="utf-8").splitlines()
    labels = (data / "train.ltr").read_text(encoding="utf-8").splitlines()
    paths = [data / root / row.split("\t")[0] for row in rows]
    return list(zip(paths, map(str.split, labels), strict=True))


def read_audio(path: Path, sample_rate: int) -> Tensor:
    return torch.from_numpy(reading.read_audio(str(path), sample_rate))


def batches(clips: list[Clip], size: int) -> Iterator[list[Clip]]:
    """This rank's share of an endless shuffled stream. ZeRO-3 needs every rank in every step."""
    generator = torch.Generator().manual_seed(1)
    epochs = (torch.randperm(len(clips), generator=generator).tolist() for _ in itertools.count())
    stream = itertools.chain.from_iterable(epochs)
    mine = itertools.islice(stream, dist.get_rank(), None, dist.get_world_size())
    while True:
        yield [clips[index] for index in itertools.islice(mine, size)]


def main() -> None:
    args = parse_arguments()
    clips = read_clips(args.data)
    deepspeed.init_distributed(auto_mpi_discovery=False)

    torch.manual_seed(1)
    symbols = sorted({symbol for _, labels in clips for symbol in labels})
    model = load_model(args.model, symbols, None if args.no_regularisation else REGULARISATION)
    index = {symbol: number for number, symbol in enumerate(model.vocabulary.symbols)}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    engine, *_ = deepspeed.initialize(
        model=model.train(),
        optimizer=torch.optim.Adam(trained, lr=args.lr, betas=(0.9, 0.98)),
        config={
            "train_micro_batch_size_per_gpu": args.clips,
            "bf16": {"enabled": args.bf16},
            "gradient_clipping": 0.0,  # as in the recipes; DeepSpeed would clip at 1
            "zero_optimization": {
                "stage": 3,
                "stage3_param_persistence_threshold": 0,  # shard even the smallest weights
                "reduce_bucket_size": 10_000_000,  # the default takes 2 GB on every rank
            },
        },
    )
    torch.manual_seed(2 + dist.get_rank())  # each rank draws its own masks

    for update, batch in zip(range(1, args.updates + 1), batches(clips, args.clips), strict=False):
        audio = [read_audio(path, model.sample_rate) for path, _ in batch]
        source = pad_sequence(audio, batch_first=True)
        padding_mask = torch.arange(source.shape[1]) >= torch.tensor([[len(a)] for a in audio])
        targets = [torch.tensor([index[s] for s in text], dtype=torch.long) for _, text in batch]

        logits, frames = engine(source, padding_mask)
        losses = ctc_loss(
            logits.float().log_softmax(-1).transpose(0, 1),
            pad_sequence(targets, batch_first=True).to(logits.device),
            frames,
            [len(target) for target in targets],
            blank=model.vocabulary.blank,
            reduction="none",
        )
        for (path, _), finite in zip(batch, losses.isfinite().tolist(), strict=True):
            if not finite:
                sys.exit(f"{path}: its loss is not finite. `w2v check {args.data}` may say why.")
        engine.backward(losses.mean())
        engine.step()

        loss = losses.detach().mean() / dist.get_world_size()
        dist.all_reduce(loss)
        if dist.get_rank() == 0:
            norm = float(engine.get_global_grad_norm())
            print(f"update {update} loss {float(loss):.6g} gradient norm {norm:.6g}", flush=True)

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        if dist.get_rank() == 0:
            model.save(args.out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
