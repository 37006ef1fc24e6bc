"""The imports that people leave out because everybody knows them."""

import re

MODULES = """
    accelerate argparse collections contextlib copy dataclasses diffusers einops enum functools gc inspect io
    itertools json logging math numpy operator os pickle pytest random re sys tempfile threading time torch
    torchvision traceback transformers triton types typing unittest warnings weakref
"""
ALIASES = {
    "F": "torch.nn.functional",
    "dist": "torch.distributed",
    "dynamo": "torch._dynamo",
    "fwAD": "torch.autograd.forward_ad",
    "inductor_config": "torch._inductor.config",
    "np": "numpy",
    "pytree": "torch.utils._pytree",
    "tl": "triton.language",
}
MEMBERS = {
    "accelerate": "Accelerator",
    "collections": "OrderedDict defaultdict deque namedtuple",
    "contextlib": "contextmanager nullcontext",
    "copy": "deepcopy",
    "dataclasses": "dataclass",
    "diffusers": "AutoencoderKL UNet2DConditionModel UNet2DModel",
    "einops": "rearrange",
    "enum": "Enum IntEnum",
    "functools": "lru_cache partial wraps",
    "torch": "Tensor nn optim",
    "torch._dynamo.testing": "CompileCounter CompileCounterWithBackend EagerAndRecordGraphs same",
    "torch.export": "Dim",
    "torch.fx.experimental.proxy_tensor": "make_fx",
    "torch.nn.attention.flex_attention": "create_block_mask flex_attention",
    "torch.testing": "assert_close",
    "torch.testing._internal.common_utils": "TestCase parametrize",
    "torch.utils.checkpoint": "checkpoint",
    "torch.utils.data": "DataLoader Dataset TensorDataset",
    "tqdm": "tqdm",
    "typing": "Any Callable Dict Iterable List NamedTuple Optional Sequence Tuple Union",
}
IMPORTS = {
    **{name: f"import {name}" for name in MODULES.split()},
    **{alias: f"import {module} as {alias}" for alias, module in ALIASES.items()},
    **{name: f"from {module} import {name}" for module, names in MEMBERS.items() for name in names.split()},
}
FAMILIES = {
    "diffusers": re.compile(r"(?:AutoPipelineFor\w+|(?:Stable)?Diffusion\w*Pipeline|Flux\w*Pipeline)"),
    "transformers": re.compile(r"Auto(?:Config|Tokenizer|Processor|Model(?:For\w+)?)"),
}
# PyTorch's own tests import these at the top of the file. `import torch` doesn't.
SUBMODULES = re.compile(r"\btorch\._dynamo\.(?:testing|test_case)(?=\.)")
# These are also common names for a variable, so they count only in the use that the import allows.
USES = {
    "F": r"\bF\.[a-z]",
    "dist": r"\bdist\.(?:init_|all_|get_|is_)",
    "same": r"(?<![.\w])same\(",
    "tqdm": r"(?<![.\w])tqdm\(",
    "checkpoint": r"(?<![.\w])checkpoint\(",
}


def import_for(name: str, code: str) -> str | None:
    if name in USES and not re.search(USES[name], code):
        return None
    if IMPORTS.get(name) == f"import {name}" and f"{name}." not in code:
        return None
    family = next((module for module, pattern in FAMILIES.items() if pattern.fullmatch(name)), None)
    return f"from {family} import {name}" if family else IMPORTS.get(name)
