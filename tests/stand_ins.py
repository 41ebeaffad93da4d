"""Tiny models and data with the shape of real ones."""

import csv

import numpy as np
import pandas as pd
import torch
import transformers
from PIL import Image

DOMAINS = ("art_painting", "cartoon", "photo", "sketch")
CLASSES = ("dog", "horse", "house")
WORDS = ["good", "great", "fine", "bad", "poor", "awful", "this", "is", "a", "book", "film", "toy", "lamp"]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def write_images(root, domains=DOMAINS, classes=CLASSES, count=5):
    """Not square, so that a crop would show. The class sets the brightest channel."""
    rng = np.random.default_rng(0)
    for domain in domains:
        for number, name in enumerate(classes):
            (root / domain / name).mkdir(parents=True)
            for index in range(count):
                pixels = rng.integers(0, 140, (5, 8, 3))
                pixels[..., number % 3] += 100
                Image.fromarray(pixels.astype(np.uint8)).resize((56, 40)).save(root / domain / name / f"{index}.png")
    return root


def write_texts(path):
    rng = np.random.default_rng(0)
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label", "domain"])
        for index in range(80):
            thing, positive = WORDS[9 + index % 4], index // 4 % 2
            words = rng.choice(WORDS[:3] if positive else WORDS[3:6], rng.integers(1, 5))
            writer.writerow([f"this is a {' '.join(words)} {thing}", "positive" if positive else "negative", thing])
    return path


def reviews(sites, count=60, noise=0.0, seed=0):
    """`count` rows for each site. The words tell "sick" from "healthy", except in a share of `noise`."""
    rng, rows = np.random.default_rng(seed), []
    for site in sites:
        for is_sick in rng.permutation(count) % 2:
            words = rng.choice(WORDS[3:6] if is_sick != (rng.random() < noise) else WORDS[:3], rng.integers(2, 5))
            rows.append((" ".join([*rng.choice(WORDS[6:], 2), *words]), "sick" if is_sick else "healthy", site))
    return pd.DataFrame(rows, columns=["text", "label", "domain"])


def vit(**overrides):
    config = transformers.ViTConfig(image_size=32, patch_size=8, initializer_range=0.2, **SMALL, **overrides)
    return transformers.ViTForImageClassification(config)


def with_pretrained_statistics(model):
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.5, 1.5)
            module.weight.data.uniform_(0.5, 1.5)
            module.bias.data.normal_(0, 0.1)
    return model


def resnet(**overrides):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", **overrides
    )
    return with_pretrained_statistics(transformers.ResNetForImageClassification(config))


def timm_model(architecture, size, **model_args):
    pretrained = {"input_size": [3, size, size], "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25], "crop_pct": 0.8}
    config = transformers.TimmWrapperConfig(
        architecture=architecture, num_labels=5, model_args=model_args, pretrained_cfg=pretrained
    )
    return with_pretrained_statistics(transformers.TimmWrapperForImageClassification(config))


def save_models(root):
    torch.manual_seed(0)
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary)
    bert = transformers.DistilBertConfig(
        vocab_size=len(vocabulary), dim=16, n_layers=1, n_heads=2, hidden_dim=32, initializer_range=0.2
    )
    gpt = transformers.GPT2Config(
        vocab_size=len(vocabulary), n_embd=16, n_layer=1, n_head=2, bos_token_id=2, eos_token_id=3
    )
    dino = transformers.Dinov2Config(
        image_size=56, patch_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    cropping = transformers.BitImageProcessor(size={"shortest_edge": 40}, crop_size={"height": 32, "width": 32})
    kinds = {
        "vit": (
            vit(num_labels=5, hidden_dropout_prob=0.1),
            transformers.ViTImageProcessor(size={"height": 32, "width": 32}),
        ),
        "resnet": (
            resnet(num_labels=5),
            transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.875),
        ),
        "dinov2": (transformers.Dinov2Model(dino), cropping),
        "timm": (timm_model("resnet10t", 32, channels=[8, 8, 16, 16], stem_width=8), None),
        "timm_vit": (timm_model("vit_tiny_patch16_224", 32, img_size=32, embed_dim=24, depth=1), None),
        "text": (transformers.DistilBertModel(bert), tokenizer),
        "gpt": (transformers.GPT2LMHeadModel(gpt), tokenizer),
    }
    for kind, parts in kinds.items():
        for part in filter(None, parts):
            part.save_pretrained(root / kind)
    (root / "vit" / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    return {kind: str(root / kind) for kind in kinds}


def bands(rng, value, shift=0.0, side=8):
    """Eight channels on scales of their own. Only the sixth less the seventh shows the value."""
    array = rng.normal(size=(8, side, side)) + shift
    array[5] += value
    array[6] -= value
    return (array * np.geomspace(1, 3000, 8)[:, None, None] + 100).astype(np.float32)


def write_poverty_map(root, rows_per_country=8):
    from hf_dgsam.data.readers.wilds import COUNTRIES

    rng, folder = np.random.default_rng(0), root / "poverty_v1.1"
    (folder / "images").mkdir(parents=True)
    lines = [",country,year,lat,wealthpooled,urban"]
    for row, country in enumerate(rng.permutation(np.repeat(np.concatenate([*COUNTRIES.values()]), rows_per_country))):
        wealth = rng.normal()
        np.savez_compressed(folder / f"images/landsat_poverty_img_{row}.npz", x=bands(rng, wealth, len(country) / 30))
        lines.append(f"{row},{country},2011,-12.35,{wealth},{row % 2 == 0}")
    (folder / "dhs_metadata.csv").write_text("\n".join(lines))
    return root


def write_global_wheat(root, rows_per_session=6):
    """A yellow square, or now and then none, on each session's own ground."""
    rng, folder = np.random.default_rng(0), root / "globalwheat_v1.1"
    (folder / "images").mkdir(parents=True)
    sessions = {"official_train": range(6), "official_val": [18], "official_test": [30, 31]}
    for table, numbers in (sessions | {"fixed_train_val": [0], "fixed_train_test": [1]}).items():
        lines = ["image_name,BoxesString,domain"]
        for session, row in ((session, row) for session in numbers for row in range(rows_per_session)):
            pixels = rng.integers(0, 30, (40, 48, 3)) + np.random.default_rng(session).integers(0, 60, 3)
            (left, top), boxes = rng.integers(0, 22, 2), "no_box"
            if row % 6:
                pixels[top : top + 18, left : left + 24], boxes = (240, 220, 60), f"{left} {top} {left + 24} {top + 18}"
            Image.fromarray(pixels.astype(np.uint8)).save(folder / "images" / (name := f"{table}{session}_{row}.png"))
            lines.append(f"{name},{boxes},{session}")
        (folder / f"{table}.csv").write_text("\n".join(lines))
    return root


def save_detector(folder):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic")
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "dropout": 0.0, "init_std": 0.2}
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=2, num_labels=5, **sizes, **heads)
    transformers.DetrForObjectDetection(config).save_pretrained(folder)
    transformers.DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": 48}).save_pretrained(folder)
    return str(folder)


def save_listener(folder, kind="whisper"):
    torch.manual_seed(0)
    if kind == "whisper":
        sizes = {"d_model": 16, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 1}
        heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.2, "classifier_proj_size": 8}
        tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
        config = transformers.WhisperConfig(vocab_size=8, begin_suppress_tokens=None, **sizes, **heads, **tokens)
        model, extractor = transformers.WhisperModel(config), transformers.WhisperFeatureExtractor()
    else:
        convolutions = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
        config = transformers.Wav2Vec2Config(**SMALL, **convolutions, initializer_range=0.2)
        model, extractor = transformers.Wav2Vec2Model(config), transformers.Wav2Vec2FeatureExtractor()
    model.save_pretrained(folder)
    extractor.save_pretrained(folder)
    return str(folder)


def tone(hertz, seconds=0.4, rate=16_000):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)
