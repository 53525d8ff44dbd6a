"""The programs in examples/, against the big models doing the same by themselves."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from support import vocabularies
from support import zoo as zoo_module
from support.pictures import PHOTOGRAPHS, picture

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


def test_llava_generates_the_same_tokens(zoo, tmp_path, run, capsys):
    saved, folder = zoo("llava"), tmp_path / "llava"
    shutil.copytree(saved.path, folder)
    tokenizer = vocabularies.gemma()
    tokenizer.add_tokens(
        [f"<{n}>" for n in range(len(tokenizer), zoo_module.IMAGE_TOKEN)] + ["<image>"]
    )
    tokenizer.save_pretrained(folder)
    answers = set()
    for seed in range(3):
        picture(seed=seed).save(tmp_path / "image.png")
        example = run("llava_generate.py", folder, tmp_path / "image.png", "the <image> cat")
        ids = tokenizer(f"the {'<image>' * 16} cat", return_tensors="pt").input_ids
        own = saved.model.generate(
            ids, **saved.pixels([picture(seed=seed)]), max_new_tokens=20, do_sample=False
        )
        assert example["answer"] == own[0, ids.shape[1] :].tolist()
        answers.add(tuple(example["answer"]))
    assert len(answers) > 1, "the answer must depend on the image for this to show anything"


@pytest.mark.slow
def test_sdxl_paints_the_same_image(tmp_path, run):
    diffusers = pytest.importorskip("diffusers", reason="diffusers is not installed")
    torch.manual_seed(0)
    tokenizers = vocabularies.clip(), vocabularies.clip(pad="!")
    config = hf.CLIPTextConfig(
        **zoo_module.TEXT, vocab_size=len(tokenizers[0]), eos_token_id=2, projection_dim=32
    )
    unet = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=192,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + 32,
    )
    pipeline = diffusers.StableDiffusionXLPipeline(
        diffusers.AutoencoderKL(block_out_channels=(32,), sample_size=16),
        zoo_module.randomise(hf.CLIPTextModel(config), 1),
        zoo_module.randomise(hf.CLIPTextModelWithProjection(config), 2),
        *tokenizers,
        unet,
        diffusers.EulerDiscreteScheduler(),
    )
    pipeline.save_pretrained(tmp_path)

    def own(prompt):
        image = pipeline(
            prompt, num_inference_steps=3, generator=torch.Generator().manual_seed(0)
        ).images[0]
        return np.asarray(image, int)

    run("sdxl_prompt.py", tmp_path, "a cat!", tmp_path / "out.png", 3)
    ours = np.asarray(Image.open(tmp_path / "out.png"), int)
    assert np.abs(ours - own("a cat!")).max() <= 1
    assert np.abs(ours - own("the lazy dog")).max() > 5


@pytest.mark.real_weights
def test_the_demo_finds_the_cat(tmp_path, run, capsys):
    for path in PHOTOGRAPHS[:4]:
        shutil.copy(path, tmp_path)
    run("demo.py", "a cat", tmp_path)
    assert capsys.readouterr().out.splitlines()[1].endswith("chelsea.png")


@pytest.mark.real_weights
@pytest.mark.slow
def test_smolvlm_says_the_same_words(tmp_path, run, capsys):
    name, question = "HuggingFaceTB/SmolVLM-256M-Instruct", "What animal is this?"
    image = Image.open(PHOTOGRAPHS[2]).crop((0, 70, 451, 180))  # one row of tiles, to save time
    image.save(tmp_path / "cat.png")
    run("smolvlm_generate.py", tmp_path / "cat.png", question)

    processor = hf.Idefics3Processor(
        hf.Idefics3ImageProcessorPil.from_pretrained(name),
        hf.AutoTokenizer.from_pretrained(name),
        image_seq_len=64,
    )
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = processor.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    inputs = processor(images=[image], text=text, return_tensors="pt")
    model = hf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    own = model.generate(**inputs, max_new_tokens=20, do_sample=False)[
        0, len(inputs.input_ids[0]) :
    ]
    words = processor.tokenizer.decode(own, skip_special_tokens=True)
    assert capsys.readouterr().out == f"{words}\n" and "cat" in words.lower()
