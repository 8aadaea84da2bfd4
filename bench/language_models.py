"""SmolLM2-135M-Instruct in each runtime's own form, made on first use in the folder named by KILN_MODELS."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from models import cache_folder

HUB = "HuggingFaceTB/SmolLM2-135M-Instruct"


def snapshot() -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(HUB, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


def export_into(folder: Path, model: Any) -> None:
    """Keeps the ONNX file that `tensorkiln.build(model)` would make and discard."""
    from tensorkiln._transformers import exported_language_model

    with exported_language_model(model) as path:
        shutil.copytree(Path(path).parent, folder)


def float_file() -> Path:
    folder = cache_folder() / "smollm2"
    if not folder.exists():
        import torch
        import transformers

        export_into(folder, transformers.AutoModelForCausalLM.from_pretrained(HUB, dtype=torch.float32))
    return folder / "model.onnx"


def genai_folder(precision: str) -> Path:
    """From onnxruntime-genai's builder, with its default settings."""
    folder = cache_folder() / f"smollm2_genai_{precision}"
    if not folder.exists():
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", precision, "-e", "cpu"]
        paths = ["-i", str(snapshot()), "-o", str(folder), "-c", str(cache_folder() / "genai")]
        subprocess.run(builder + paths, check=True, capture_output=True)
    return folder


def write_gguf(path: Path) -> None:
    import gguf
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(HUB, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(HUB)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    gguf.SpecialVocab(snapshot(), load_merges=True).add_to_gguf(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        array = parameter.detach().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and not the halves of a head.
            array = array.reshape(-1, 2, config.head_dim // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(kind: str) -> Path:
    """With every matrix of that kind: by default llama.cpp would keep the tied table in 8 bits."""
    path = cache_folder() / f"smollm2.{kind}.gguf"
    if not path.exists() and kind == "F32":
        write_gguf(path)
    elif not path.exists():
        command = ["llama-quantize", "--pure", "--token-embedding-type", kind, str(gguf_file("F32")), str(path), kind]
        subprocess.run(command, check=True, capture_output=True)
    return path
