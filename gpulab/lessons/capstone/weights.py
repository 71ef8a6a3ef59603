"""Loads a T5. transformers takes seconds to import, so only these functions import it."""

from pathlib import Path
from typing import Any

import torch

from gpulab import lab
from gpulab.lab.errors import LabError


def random_t5(**sizes: Any) -> Any:
    """t5-small's architecture, unless `sizes` differ, with seeded random weights."""
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config.from_dict({"decoder_start_token_id": 0} | sizes)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model: Any = T5ForConditionalGeneration(config)
    words = model.eval().requires_grad_(False).shared.weight
    words *= 0.02  # or each token's own embedding drowns the layers, and it only repeats itself
    words[model.config.eos_token_id] = 0  # so that it never ends early
    return model


def _online(name: str) -> bool:
    """One quick try. Left to itself, the hub's client retries for half a minute."""
    import huggingface_hub

    try:
        huggingface_hub.file_exists(name, "config.json")
    except Exception:  # whatever it was, a folder or an earlier download may still serve
        return False
    return True


def load(name: str | Path) -> tuple[Any, Any]:
    """A model and its tokenizer, from Hugging Face or a folder. Failing that, a stand-in."""
    import huggingface_hub
    import transformers

    transformers.logging.disable_progress_bar()
    huggingface_hub.logging.set_verbosity_error()
    place = str(Path(name).expanduser())
    if Path(place).is_absolute() and not Path(place).is_dir():
        raise LabError(f"There is no folder {place}.")
    where: dict[str, Any] = {"local_files_only": Path(place).is_dir() or not _online(place)}
    try:
        config = transformers.AutoConfig.from_pretrained(place, **where)
        if config.model_type != "t5":
            raise LabError(f"The lesson's step is for T5, and {name} is a {config.model_type}.")
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(place, **where)
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(place, **where).float()
        print(f"[source: the weights of {name}]")
    except OSError as error:
        cause = str(error).partition("\n")[0]
        print(
            f"[source: random weights, because {name} could not be loaded. {cause} "
            "Every cell and chart still works, but you will read token numbers in place of text. "
            "For text, go online or give `load` a folder that holds the model.]"
        )
        model, tokenizer = random_t5(), transformers.ByT5Tokenizer()  # it needs no files
        tokenizer.batch_decode = lambda tokens, **_: [str(row) for row in tokens.tolist()]
    return model.requires_grad_(False).to(lab.device()), tokenizer
