"""Run as a script, under either version of transformers: loads exported folders and saves what they compute."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

TEXT = "def f(x):\n\treturn 'é 中文 🙂' , x ."


def main(version, results, *folders):
    assert transformers.__version__.startswith(f"{version}."), transformers.__version__
    tokens = torch.from_numpy(np.load(Path(results) / "tokens.npy")).long()
    for folder in map(Path, folders):
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(loading.values()), loading
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        prompt = tokenizer(TEXT, return_tensors="pt")
        assert prompt.input_ids.tolist() == [list(TEXT.encode())]
        assert (tokenizer.decode(prompt.input_ids[0]), tokenizer.eos_token_id) == (TEXT, 256)
        assert model.generate(**prompt, min_new_tokens=2, max_new_tokens=2).shape[1] == len(TEXT.encode()) + 2
        with torch.no_grad():
            np.save(Path(results) / f"{folder.name}-{version}.npy", model(tokens).logits.numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
