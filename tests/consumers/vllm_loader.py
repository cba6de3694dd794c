"""Runs in vLLM's environment. For each line `[folder, ranks, flags]` of its input, it prints what vLLM made of that.

vLLM's config parsing, name mapping, choice of scheme, sharding and weight loaders are real, with the check for missing
tensors on. Its kernels are stand-ins, so nothing is computed. Given engine flags, it sizes the KV cache instead.
"""

import bisect
import json
import logging
import os
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_CONFIGURE_LOGGING": "0"}
ANSWERS, sys.stdout = sys.stdout, sys.stderr
QUANTIZATION = "vllm.model_executor.layers.quantization.compressed_tensors"


def choose_stand_in_kernels():
    for module in [module for name, module in sys.modules.items() if name.startswith(QUANTIZATION)]:
        for name in list(vars(module)):
            verb, kind = name.partition("_")[0], name.rpartition("_")[2]
            if verb in ("init", "choose") and kind == "kernel":
                setattr(module, name, mock.Mock(return_value=mock.MagicMock(__name__="StandIn")))
            elif (verb, kind) == ("select", "backend"):
                setattr(module, name, mock.Mock(return_value=(mock.MagicMock(), mock.MagicMock())))


def import_vllm():
    import torch

    for operator in ("nms", "qnms"):  # PyPI's torchvision registers kernels for these, which only a CUDA torch defines
        torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")
    import vllm.engine.arg_utils
    import vllm.model_executor.model_loader
    from vllm.model_executor.models import registry
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    root = Path(__import__(QUANTIZATION, fromlist=["_"]).__file__).parent
    for file in sorted([*root.glob("schemes/*.py"), *root.glob("compressed_tensors_moe/*.py")]):
        if "flydsl" not in file.name:  # AMD's
            __import__(f"{QUANTIZATION}.{file.parent.name}.{file.stem}")
    choose_stand_in_kernels()
    type(vllm.platforms.current_platform).check_and_update_config = mock.Mock()
    CPUAttentionBackend.supports_kv_cache_dtype = mock.Mock(return_value=True)
    vllm._custom_ops.scaled_fp8_quant = lambda values, scale, **_: (values.div(scale).to(torch.float8_e4m3fn), scale)
    registry._run_in_subprocess = lambda function: function()


def least_cache_bytes(engine):
    """The smallest KV cache with which vLLM agrees to start, found by asking its own planner."""
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
    from vllm.v1.core import kv_cache_planning
    from vllm.v1.worker.cpu.attn_utils import get_kv_cache_layer_configs

    current_platform.update_block_size_for_backend(engine)
    layers = get_kv_cache_layer_configs(engine)
    resolve_kv_cache_layout(engine, [["LBNHC"]], list(layers.values()))
    groups = kv_cache_planning.get_global_kv_cache_groups(engine, [layers])

    def starts(memory):
        try:
            kv_cache_planning.get_kv_cache_configs(engine, [layers], [memory], groups)
        except ValueError:
            return False
        return True

    return bisect.bisect_left(range(1 << 40), True, key=starts)


def load_rank(folder, rank, ranks, flags, scratch):
    from vllm import config, distributed
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    logged = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: logged.append(record.getMessage())
    logging.getLogger("vllm").addHandler(handler)
    quick = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 32, "use_tqdm_on_load": False}
    strict = {"enable_weights_track": True}
    engine = EngineArgs(
        folder, tensor_parallel_size=ranks, model_loader_extra_config=strict, **quick | flags
    ).create_engine_config()
    with config.set_current_vllm_config(engine), set_default_torch_dtype(engine.model_config.dtype):
        distributed.init_distributed_environment(ranks, rank, f"file://{scratch}/group", rank, "gloo")
        distributed.ensure_model_parallel_initialized(ranks, 1)
        loader = get_model_loader(engine.load_config)
        model = loader.create_model(engine, engine.model_config)
        if flags:
            return {"cache_bytes": least_cache_bytes(engine)}
        for module in model.modules():  # NVFP4A16's experts have these too, and never use them
            if getattr(getattr(module, "quant_method", None), "use_a16", False) and hasattr(module, "w2_weight_scale"):
                module.w13_input_global_scale.data = module.w2_input_global_scale.data = module.w2_weight_scale[
                    :0
                ].float()
        loader.load_weights(model, engine.model_config)
        schemes, cache_scales = {}, []
        for name, module in model.named_modules():
            if scheme := getattr(module, "scheme", None):
                scheme.process_weights_after_loading(module)
            if "MoE" in type(getattr(module, "quant_method", None)).__name__ or scheme:
                schemes[name] = type(scheme or module.quant_method).__name__
            if "k_scale" in module._parameters and engine.cache_config.cache_dtype.startswith("fp8"):
                cache_scales += [float(module.k_scale), float(module.v_scale)]
    return {"schemes": schemes, "cache_scales": cache_scales, "warnings": [line for line in logged if "scale" in line]}


def load(folder, ranks, flags):
    """In a process for each rank, since vLLM's groups serve one model. The answer is the first fault, or rank 0's."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VLLM_CACHE_ROOT"] = scratch
        for rank in range(ranks):
            if os.fork() == 0:
                try:
                    answer = load_rank(folder, rank, ranks, flags, scratch)
                except BaseException:
                    answer = {"error": traceback.format_exc(limit=-3)}
                Path(scratch, f"{rank}.json").write_text(json.dumps(answer))
                os._exit(0)
        for _ in range(ranks):
            os.wait()
        answers = [json.loads(Path(scratch, f"{rank}.json").read_text()) for rank in range(ranks)]
    return next((answer for answer in answers if "error" in answer), answers[0])


if __name__ == "__main__":
    import_vllm()
    for request in sys.stdin:
        print(json.dumps(load(*json.loads(request))), file=ANSWERS, flush=True)
