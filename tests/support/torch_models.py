"""Small PyTorch models, each as (model, keyword arguments), and a step's measured peak."""

from itertools import accumulate

import torch
import transformers
from torch import nn
from torch.nn import functional

from remat_opt._support.garbage import pausing_collection


def _language_model(model, vocabulary, batch, length):
    tokens = torch.randint(vocabulary, (batch, length))
    return model.train(), {"input_ids": tokens, "labels": tokens.clone()}


def gpt2(layers=2, width=64, heads=4, vocabulary=128, batch=4, length=128, dropout=0.1):
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(
        n_layer=layers,
        n_embd=width,
        n_head=heads,
        vocab_size=vocabulary,
        n_positions=length,
        use_cache=False,
        **drops,
    )
    return _language_model(transformers.GPT2LMHeadModel(config), vocabulary, batch, length)


_SMALL = {
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "vocab_size": 128,
    "use_cache": False,
}


def bert():
    config = transformers.BertConfig(num_hidden_layers=2, **_SMALL)
    model, batch = _language_model(transformers.BertForMaskedLM(config), 128, 4, 128)
    return model, {
        **batch,
        "attention_mask": (torch.arange(128) < torch.tensor([[128], [90], [128], [7]])).long(),
    }


def llama(layers=2, batch=4, length=128, **sizes):
    config = transformers.LlamaConfig(num_hidden_layers=layers, **_SMALL | sizes)
    return _language_model(transformers.LlamaForCausalLM(config), config.vocab_size, batch, length)


def resnet(depths=(2, 2), widths=(32, 64), batch=8, size=64):
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=list(widths), depths=list(depths), num_labels=10
    )
    arguments = {"pixel_values": torch.randn(batch, 3, size, size), "labels": torch.randint(10, (batch,))}
    return transformers.ResNetForImageClassification(config).train(), arguments


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            layers = [
                (nn.Conv2d(n, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True))
                for n in (inputs, outputs)
            ]
            return nn.Sequential(*layers[0], *layers[1])

        self.down = nn.ModuleList([block(3, 8), block(8, 16), block(16, 16)])
        self.up = nn.ModuleList([block(32, 8), block(16, 8)])
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, x, target):
        skips = []
        for block in self.down:
            skips.append(block(functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([functional.interpolate(x, scale_factor=2), skips.pop()], 1))
        return {"loss": functional.mse_loss(self.head(x), target)}


def unet(batch=4, size=64):
    return UNet(), {"x": torch.randn(batch, 3, size, size), "target": torch.randn(batch, 1, size, size)}


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(16, 48), nn.Linear(48, 1)

    def forward(self, x):
        state = None
        for token in x:
            state = self.cell(token, state)
        return {"loss": self.head(state[0]).square().mean()}


def lstm():
    return Unrolled(), {"x": torch.randn(12, 256, 16)}


MODELS = {build.__name__: build for build in (gpt2, bert, llama, resnet, unet, lstm)}


def step(model, batch):
    """The result stays alive through the backward pass, as in a loop that logs it."""
    result = model(**batch)
    result["loss"].backward()
    return result["loss"].detach()


def peak_of(call):
    """By the profiler: the most that a call allocates, with no credit for garbage freed meanwhile."""
    with pausing_collection(), torch.profiler.profile(profile_memory=True) as profiler:
        call()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def resident_bytes(model, batch):
    tensors = {
        id(x): x for x in (*model.parameters(), *model.buffers(), *batch.values()) if torch.is_tensor(x)
    }
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors.values())


def measured_peak(model, batch):
    """What one step allocates, on top of the parameters, buffers and inputs."""
    model.zero_grad()
    return peak_of(lambda: step(model, batch)) + resident_bytes(model, batch)
