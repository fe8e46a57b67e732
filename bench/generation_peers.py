"""llama.cpp and onnxruntime-genai, on the same weights as a Llama of transformers."""

import ctypes
import importlib
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from numpy.typing import NDArray

THREADS = 2


def write_gguf(model: Any, path: Path) -> None:
    """With no tokenizer, since the benchmark passes ids."""
    gguf, config = importlib.import_module("gguf"), model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        array = weight.detach().float().numpy()
        if "q_proj" in name or "k_proj" in name:
            # It rotates neighbours, where transformers rotates the two halves of a head.
            array = array.reshape(-1, 2, config.head_dim // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, (".weight",)), array.astype("f2" if array.ndim == 2 else "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama() -> Any:
    api = importlib.import_module("llama_cpp")
    importlib.import_module("llama_cpp._logger").set_verbose(False)
    api.llama_backend_init()
    return api


def quantize_gguf(source: Path, bits: int, path: Path) -> None:
    options = llama().llama_model_quantize_default_params()
    options.ftype = llama().LLAMA_FTYPE_MOSTLY_Q4_0 if bits == 4 else llama().LLAMA_FTYPE_MOSTLY_Q8_0
    if llama().llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)) != 0:
        raise SystemExit(f"llama.cpp cannot quantize {source}")


class LlamaCpp:
    """Through its C API, with one sequence."""

    def __init__(self, path: Path, has_flash_attention: bool, room: int) -> None:
        self.api = api = llama()
        self.model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = room
        options.n_threads = options.n_threads_batch = THREADS
        options.flash_attn_type = int(has_flash_attention)
        self.context, self.batch = api.llama_init_from_model(self.model, options), api.llama_batch_init(room, 0, 1)
        self.words, self.length = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model)), 0

    def __del__(self) -> None:
        self.api.llama_batch_free(self.batch)
        self.api.llama_free(self.context)
        self.api.llama_model_free(self.model)

    def logits(self, ids: list[int], kept: int = 1) -> NDArray[np.float32]:
        batch = self.batch
        batch.n_tokens = len(ids)
        for i, token in enumerate(ids):
            batch.token[i], batch.pos[i], batch.logits[i] = token, self.length + i, i >= len(ids) - kept
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        if self.api.llama_decode(self.context, batch) != 0:
            raise SystemExit("llama.cpp cannot decode")
        self.length += len(ids)
        return np.ctypeslib.as_array(self.api.llama_get_logits(self.context), (kept, self.words))

    def generate(self, ids: list[int], count: int) -> None:
        for _ in range(count):
            ids = [int(self.logits(ids).argmax())]

    def rewind(self, length: int) -> None:
        self.api.llama_memory_seq_rm(self.api.llama_get_memory(self.context), 0, length, -1)
        self.length = length


def write_genai(model: Any, bits: int, folder: Path) -> None:
    """With a head of 8 bits, as the others have."""
    model.save_pretrained(source := folder / "source")
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(source)
    options = [
        "accuracy_level=4",
        "prune_lm_head=true",
        "matmul_mixed_precision=last_matmul:int8",
        "hf_token=false",
        "shared_embeddings=false",
    ]
    command = ["-i", source, "-o", folder, "-c", folder / "cache", "-p", f"int{bits}", "-e", "cpu", "--extra_options"]
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    subprocess.run([*builder, *map(str, command), *options], check=True, capture_output=True)
    for file in source.glob("*.safetensors"):
        file.unlink()


class Genai:
    def __init__(self, folder: Path, room: int) -> None:
        api = importlib.import_module("onnxruntime_genai")
        config = api.Config(str(folder))
        config.overlay(f'{{"model": {{"decoder": {{"session_options": {{"intra_op_num_threads": {THREADS}}}}}}}}}')
        self.model = api.Model(config)
        options = api.GeneratorParams(self.model)
        options.set_search_options(max_length=room, min_length=room, do_sample=False)
        self.generator = api.Generator(self.model, options)

    def generate(self, ids: list[int], count: int) -> None:
        self.generator.append_tokens(np.array([ids], np.int32))
        for _ in range(count):
            self.generator.generate_next_token()

    def rewind(self, length: int) -> None:
        self.generator.rewind_to(length)
