"""Cases with the libraries that users bring. test_third_party.py launches them."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import albumentations
import datasets
import numpy as np
import pytest
import schedulefree
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, default_collate
from transformers import GPT2Config, GPT2LMHeadModel

import dpar
from tests.data.helpers import alone, assert_resumes_everywhere, global_batches, no_warnings
from tests.support.oracle import FEW, Topic, assert_exact, mlp

suite = Topic(__file__)


@contextmanager
def shared_folder(comm):
    with tempfile.TemporaryDirectory() as folder:
        yield Path(comm.broadcast_object(folder))
        comm.barrier()


def load(comm, folder, builder, **options):
    cache = str(folder / f".cache-{comm.rank}")
    return datasets.load_dataset(builder, split="train", streaming=True, cache_dir=cache, **options)


def values(samples):
    return [default_collate(samples)["value"]]


@suite.case(**FEW, each=["in order", "shuffled"])
def a_hugging_face_stream_resumes_at_the_same_sample(comm, kind):
    with shared_folder(comm) as folder:
        files = [str(folder / f"{shard}.jsonl") for shard in range(3)]
        for shard, file in enumerate(files if comm.rank == 0 else []):
            rows = (json.dumps({"value": 5 * shard + row}) for row in range(5))
            Path(file).write_text("\n".join(rows))
        comm.barrier()

        def stream():
            rows = load(comm, folder, "json", data_files=files)
            rows = rows.map(lambda row: {"value": 2 * row["value"]})
            return rows.shuffle(seed=1, buffer_size=4) if kind == "shuffled" else rows

        def make(comm):
            return dpar.create_loader(stream(), comm, 4, collate_fn=values)

        with pytest.warns(UserWarning, match="buffer") if kind == "shuffled" else no_warnings():
            batches = assert_resumes_everywhere(comm, make, epochs=2)
        plain, expected = stream(), []
        for epoch in range(2):
            plain.set_epoch(epoch)
            expected += [batch.tolist() for (batch,) in DataLoader(plain, 4, collate_fn=values)]
        assert batches == expected


@suite.case(**FEW)
def a_hugging_face_stream_of_images_is_decoded_where_it_is_needed(comm):
    with shared_folder(comm) as folder:
        for shade in range(6 if comm.rank == 0 else 0):
            (directory := folder / "photos" / "ab"[shade // 3]).mkdir(parents=True, exist_ok=True)
            Image.new("L", (2, 2), shade).save(directory / f"{shade}.png")
        comm.barrier()
        stream, opened = load(comm, folder, "imagefolder", data_dir=str(folder / "photos")), set()

        def decode(sample):
            opened.add(sample["image"]["path"])
            return Image.open(sample["image"]["path"]).getpixel((0, 0)), sample["label"]

        loader = dpar.create_loader(stream.decode(False), comm, 6, decode=decode)
        assert global_batches(comm, loader) == [list(range(6))]
        assert len(opened) == 2


class Photos:
    def __init__(self, seed):
        steps = [albumentations.RandomCrop(3, 3), albumentations.GaussNoise(p=1)]
        self.transform = albumentations.Compose(steps, seed=seed)

    def __len__(self):
        return 7

    def __getitem__(self, index):
        image = np.arange(108, dtype=np.uint8).reshape(6, 6, 3)
        return (self.transform(image=image)["image"].flatten(),)


@suite.case(**FEW, each=["none", 5])
def albumentations_draws_alike_at_any_number_of_ranks_with_seed(comm, seed):
    def images(comm, **options):
        loader = dpar.create_loader(Photos(None if seed == "none" else seed), comm, 5, **options)
        return [
            image for _ in range(2) for batch in global_batches(comm, loader) for image in batch
        ]

    expected = images(alone(comm))
    assert images(comm) == images(comm, num_workers=2) == expected
    assert len(set(map(tuple, expected))) == 14


@suite.case(**FEW)
def gpt_2_trains_exactly_on_borrowed_samples(comm):
    data = list(torch.randint(9, (5, 3)))
    sizes = {"vocab_size": 9, "n_embd": 4, "n_layer": 1, "n_head": 1, "n_positions": 3}

    def program(job):
        model = job.place(GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)))
        optimizer = job.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model.eval())
        ours = dpar.create_loader(data, comm, 4, on_empty="borrow")
        for x in DataLoader(data, 4) if job.size == 1 else ours:
            optimizer.zero_grad()
            total = F.cross_entropy(model(x).logits.flatten(0, 1), x.flatten(), reduction="sum")
            job.mean(total, x.numel()).backward()
            optimizer.step()
        return model

    assert_exact(comm, program)


@suite.case(**FEW)
def a_sharded_schedule_free_optimizer_is_exact(comm):
    def program(job):
        model = job.place(mlp())
        optimizer = job.wrap(schedulefree.AdamWScheduleFree(model.parameters(), lr=0.1), model)
        for _ in range(2):
            optimizer.train()
            job.train(model, optimizer)
            optimizer.eval()
        return model.state_dict()  # The optimizer overwrites the gradients of its share.

    assert_exact(comm, program, shard="tensors")
