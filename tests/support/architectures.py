"""Tiny models with otherwise default configs, as (model, keyword arguments), and a check against eager."""

import copy
import importlib
import warnings
from functools import partial

import torch
import transformers
from torch import nn

import remat_opt as ro
import remat_opt.torch as rt
from tests.support.torch_models import peak_of, resident_bytes

VOCABULARY = 128
_SIZES = {
    "vocab_size": VOCABULARY,
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "d_ff"), 64),
    **dict.fromkeys(("hidden_dim", "moe_intermediate_size", "shared_expert_intermediate_size"), 64),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_decoder_layers"), 4),
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 3),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads", "num_key_value_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "rotary_dim"), 8),
    **dict.fromkeys(("num_local_experts", "num_experts"), 4),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
    "num_experts_per_tok": 2,
    "max_position_embeddings": 256,
}


def _build(kind, auto, sizes=_SIZES, **options):
    default = transformers.AutoConfig.for_model(kind)
    config = transformers.AutoConfig.for_model(
        kind, **{name: size for name, size in sizes.items() if name in vars(default)} | options
    )
    return getattr(transformers, auto).from_config(config)


def _tokens(padded=False):
    ids = torch.randint(2, VOCABULARY, (4, 96))
    mask = {"attention_mask": (torch.arange(96) < torch.tensor([[96], [70], [96], [9]])).long()}
    return {"input_ids": ids, "labels": ids.clone(), **(mask if padded else {})}


def decoder(kind, **options):
    return _build(kind, "AutoModelForCausalLM", **options), _tokens()


def encoder(kind, **options):
    return _build(kind, "AutoModelForMaskedLM", **options), _tokens(padded=True)


def translator(kind, **options):
    return _build(kind, "AutoModelForSeq2SeqLM", decoder_start_token_id=1, **options), _tokens(padded=True)


def vision(kind, sizes=_SIZES, **options):
    model = _build(kind, "AutoModelForImageClassification", sizes, **options)
    return model, {"pixel_values": torch.randn(8, 3, 64, 64), "labels": torch.randint(2, (8,))}


def whisper():
    options = {"max_source_positions": 100, "suppress_tokens": None, "begin_suppress_tokens": None}
    model = _build("whisper", "AutoModelForSpeechSeq2Seq", **options)
    return model, {"input_features": torch.randn(4, 80, 200), "labels": _tokens()["labels"]}


def listener(kind):
    """With LayerDrop, and masks drawn by NumPy."""
    model = _build(kind, "AutoModelForCTC", conv_dim=(8,) * 7, num_conv_pos_embeddings=16)
    return model, {"input_values": torch.randn(4, 16000), "labels": torch.randint(2, VOCABULARY, (4, 6))}


def classifier(library, name, size=64, **options):
    if library == "timm":
        model = importlib.import_module("timm").create_model(name, num_classes=10, **options)
    else:
        model = importlib.import_module("torchvision").models.get_model(name, num_classes=10, **options)
    return model, {"x": torch.randn(16, 3, size, size)}


def diffusion_unet():
    model = importlib.import_module("diffusers").UNet2DModel(
        block_out_channels=(8, 16, 16, 16), norm_num_groups=4
    )
    return model, {"sample": torch.randn(4, 3, 32, 32), "timestep": torch.tensor([1, 20, 300, 900])}


def conditional_unet():
    model = importlib.import_module("diffusers").UNet2DConditionModel(
        block_out_channels=(16, 16, 16, 16), norm_num_groups=4, cross_attention_dim=16
    )
    text = torch.randn(4, 7, 16)
    return model, {"sample": torch.randn(4, 4, 32, 32), "timestep": 5, "encoder_hidden_states": text}


def autoencoder():
    model = importlib.import_module("diffusers").AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    return model, {"sample": torch.randn(4, 3, 32, 32), "sample_posterior": True}


def built_in_transformer():
    mask = nn.Transformer.generate_square_subsequent_mask(64)
    arguments = {"src": torch.randn(48, 8, 32), "tgt": torch.randn(64, 8, 32), "tgt_mask": mask}
    return nn.Transformer(32, 4, 2, 2, 64), arguments


class Packed(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(16, 32, num_layers=3, dropout=0.1), nn.Linear(32, 4)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return self.head(nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0])[0])


def packed(kind):
    return Packed(kind), {"x": torch.randn(12, 256, 16), "lengths": torch.randint(4, 13, (256,))}


def fused_lstm():
    return nn.LSTM(16, 32, num_layers=8), {"input": torch.randn(12, 64, 16)}


_DECODERS = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "phi",
    "phi3",
    "gpt2",
    "gptj",
    "gpt_neox",
]
_DECODERS += ["opt", "bloom", "falcon", "olmo2", "stablelm", "mixtral", "qwen2_moe", "qwen3_moe", "olmoe"]
_ENCODERS = ["bert", "roberta", "distilbert", "albert", "electra", "deberta-v2", "mpnet"]
_STAGES = {"hidden_sizes": [8, 16, 16, 32], "depths": [2, 2, 2, 2]}

ARCHITECTURES = {
    **{kind: partial(decoder, kind) for kind in _DECODERS},
    **{kind: partial(encoder, kind) for kind in _ENCODERS},
    **{kind: partial(translator, kind) for kind in ("t5", "bart", "m2m_100")},
    **{kind: partial(vision, kind, image_size=64, patch_size=8) for kind in ("vit", "beit", "dinov2")},
    "swin": partial(
        vision, "swin", {}, image_size=64, embed_dim=8, depths=[2, 2], num_heads=[2, 2], window_size=4
    ),
    "convnext": partial(vision, "convnext", {}, **_STAGES),
    "resnet": partial(vision, "resnet", {}, embedding_size=8, **_STAGES),
    "whisper": whisper,
    **{kind: partial(listener, kind) for kind in ("wav2vec2", "hubert")},
    "torchvision mobilenet": partial(classifier, "torchvision", "mobilenet_v2", width_mult=0.25),
    "torchvision densenet": partial(classifier, "torchvision", "densenet121"),
    "timm efficientnet": partial(classifier, "timm", "test_efficientnet"),
    "timm vit": partial(classifier, "timm", "test_vit", size=160),
    "diffusers unet": diffusion_unet,
    "diffusers conditional unet": conditional_unet,
    "diffusers autoencoder": autoencoder,
    "nn.Transformer": built_in_transformer,
    "packed LSTM": partial(packed, nn.LSTM),
    "packed GRU": partial(packed, nn.GRU),
    "fused LSTM": fused_lstm,
}


def _step(model, batch, seed):
    """The loss and the peak. The result stays alive, as in a loop that logs it."""
    transformers.set_seed(seed)
    model.zero_grad()
    losses = []

    def run():
        result = model(**batch)
        first = result if isinstance(result, torch.Tensor) else result[0]
        losses.append(first if first.dim() == 0 else first.sum())
        losses[0].backward()

    peak = peak_of(run) + resident_bytes(model, batch)
    return losses[0].detach(), peak


def check_against_eager(name, share=0.7):
    """Three steps in a share of eager's peak. Returns the peaks over the budget, and the first plan."""
    torch.manual_seed(0)
    eager, batch = ARCHITECTURES[name]()
    model, fixed = copy.deepcopy(eager.train()), resident_bytes(eager, batch)
    budget = fixed + int(share * (_step(copy.deepcopy(eager), batch, 0)[1] - fixed))
    wrapped, peaks, plans = rt.wrap(model, budget), [], []
    for seed in range(3):
        with warnings.catch_warnings():
            warnings.simplefilter("error", ro.BudgetWarning)
            (ours, peak), (theirs, _) = _step(wrapped, batch, seed), _step(eager, batch, seed)
        states = [
            [loss, [p.grad for p in m.parameters()], [*m.buffers()]]
            for loss, m in ((ours, model), (theirs, eager))
        ]
        torch.testing.assert_close(*states, rtol=0, atol=0)
        assert peak <= budget
        peaks.append(peak / budget)
        plans.append(wrapped.plan)
    assert plans[0].overhead > 0
    assert "<forward ends>" in wrapped.graph.order, "the traced executor stood in"
    return peaks, plans[0]
