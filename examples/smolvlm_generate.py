"""vitpack's image features drive SmolVLM's language model.

python examples/smolvlm_generate.py cat.jpg "What is in this picture?"
"""

import sys

import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

import vitpack

CHECKPOINT = "HuggingFaceTB/SmolVLM-256M-Instruct"


def answer(image: str, question: str, length: int = 20) -> str:
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    chat = f"<|im_start|>User:<image>{question}<end_of_utterance>\nAssistant:"

    encoder = vitpack.load(CHECKPOINT, precision="float32")
    prompt = encoder.expand_prompt(tokenizer(chat).input_ids, [image])
    (features,) = encoder.image_features([image])

    smolvlm = AutoModelForImageTextToText.from_pretrained(CHECKPOINT, dtype=torch.float32)
    del smolvlm.model.vision_model, smolvlm.model.connector
    with torch.no_grad():
        rows = smolvlm.get_input_embeddings()(torch.tensor(prompt.token_ids))
        rows[prompt.image_positions[0]] = features.to(rows)
    ids = smolvlm.generate(inputs_embeds=rows[None], max_new_tokens=length, do_sample=False)
    return tokenizer.decode(ids[0], skip_special_tokens=True)


if __name__ == "__main__":
    print(answer(*sys.argv[1:3]))
