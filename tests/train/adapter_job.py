"""PEFT models of which PEFT would save too little. Run it to train each, and load its adapter.

python -m tests.train.adapter_job FOLDER
"""

import os
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_model
from torch import nn

import dpar
from dpar.train.config import load_config
from dpar.train.loop import train

CONFIG = f"""
data: "{__file__}:data"
batch_size: 8
epochs: 1
optimizer: {{name: Adam, lr: 0.01}}
export: trained
report: {{tensorboard: false, curves: false}}
"""
IDS = torch.randint(20, (16, 4), generator=torch.Generator().manual_seed(0))


def data():
    return [{"input_ids": each, "labels": int(each[0] < 10)} for each in IDS]


def bert(name="whole", **options):
    return transformers.AutoModelForSequenceClassification.from_pretrained(name, **options)


def lora(base, **options):
    return peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2, **options))


def usual():
    return lora(bert())


def widened():
    return lora(bert(dtype=torch.bfloat16).float())


def random_pooler():
    torch.manual_seed(5)  # Building it again would give the same, but loading the base does not.
    return lora(bert("masked"))


def trained_norm():
    model = usual()
    model.bert.embeddings.LayerNorm.requires_grad_(True)
    return model


def pissa():
    return lora(bert(), init_lora_weights="pissa")


def prompt():
    config = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
    return peft.get_peft_model(bert("masked"), config)


def injected():
    return peft.inject_adapter_in_model(peft.LoraConfig(), bert("masked"))


def added():
    model = bert("masked")
    model.add_adapter(peft.LoraConfig())
    return model


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, 2)

    def forward(self, input_ids):
        return self.head(self.norm(input_ids.float()))


def own():
    return peft.get_peft_model(Own(), peft.LoraConfig(target_modules=["head"]))


class HeadOutside(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = usual(), nn.Linear(2, 2)

    def forward(self, input_ids):
        return self.head(self.body(input_ids).logits)


def extra_layer():
    base = bert()
    base.bert.pooler.activation = nn.PReLU()
    return lora(base)


def run(comm, build, *overrides):
    name = build.__name__
    config = load_config(Path("job.yaml"), [f"model={__file__}:{name}", *overrides])
    assert train(config.model_copy(update={"output": Path(name).absolute()}), comm) == 0


def assert_adapter_is_the_run(comm, build, *overrides):
    """The oracle is the model with the weights of `export: all`, which no PEFT code writes."""
    run(comm, build, *overrides)
    folder = f"{build.__name__}/adapter"
    if build in (own, injected, added):  # Their adapters name no task.
        loaded = peft.PeftModel.from_pretrained(Own() if build is own else bert("masked"), folder)
    else:
        options = {"dtype": torch.bfloat16} if build is widened else {}
        loaded = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, **options)
    run(comm, build, *overrides, "export=all")
    expected = build()
    expected.load_state_dict(load_file(f"{build.__name__}/model.safetensors"))
    outputs = [each.float().eval()(input_ids=IDS) for each in (loaded, expected)]
    # PEFT rounds the trained head to the dtype of the base.
    tolerance = 1e-2 if build is widened else 1e-6
    logits = (getattr(each, "logits", each) for each in outputs)
    torch.testing.assert_close(*logits, rtol=0, atol=tolerance, msg=lambda m: f"{folder}: {m}")
    return [key for key in load_file(f"{folder}/adapter_model.safetensors") if "lora_" not in key]


def main(comm):
    Path("job.yaml").write_text(CONFIG)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=20, **sizes, initializer_range=0.5)
    transformers.BertForMaskedLM(config).save_pretrained("masked")
    transformers.BertForSequenceClassification(config).save_pretrained("whole")

    for build in (usual, widened, pissa):
        assert all("classifier" in key for key in assert_adapter_is_the_run(comm, build)), build
    for build in (random_pooler, trained_norm, prompt, injected, added, own):
        assert_adapter_is_the_run(comm, build)
    assert_adapter_is_the_run(comm, usual, "epochs=2", "export=all")  # It is kept up to date.

    Path("usual").rename("before")
    save_model(lora(bert("masked")), "start.safetensors")
    assert_adapter_is_the_run(comm, usual, "init_weights=start.safetensors")

    for build, name in ((HeadOutside, "head.weight"), (extra_layer, "bert.pooler.activation")):
        with pytest.raises(dpar.InputError, match=f"adapter cannot hold {name}"):
            run(comm, build)
        assert not list(Path(build.__name__).glob("checkpoints/*step*"))
        run(comm, build, "export=all")
        assert not Path(build.__name__, "adapter").exists()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    with dpar.create_communicator(device="cpu") as communicator:
        main(communicator)
