"""Keeping an async handler's `no_grad`, `inference_mode` and `autocast` from its neighbours.

torch holds these for each thread, and all async handlers share the loop's. So when one waits or
yields inside such a block, its modes are set aside until it goes on.
"""

import sys
from contextlib import ExitStack
from typing import Any

# Grad mode, inference mode, and how many `autocast` blocks are open.
Modes = tuple[bool, bool, int]

_DEFAULT: Modes = True, False, 0
_USUAL_DTYPES = {"cpu": "bfloat16", "cuda": "float16", "mps": "float16", "xpu": "float16"}


def present_modes() -> Modes:
    if (torch := sys.modules.get("torch")) is None:
        return _DEFAULT
    try:
        torch.autocast_increment_nesting()  # there is no call that only reads it
        depth = torch.autocast_decrement_nesting()
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), depth
    except AttributeError:  # another thread is still importing it
        return _DEFAULT


def set_aside(loops_modes: Modes) -> ExitStack | None:
    """Go back to the modes from before a handler's step. Closing the result undoes that."""
    if (own := present_modes()) == loops_modes:
        return None
    torch, undo = sys.modules["torch"], ExitStack()
    has_grad, is_inference, depth = loops_modes
    if own[2] and not depth:  # a program that runs its whole loop in `autocast` is left to it
        _leave_autocast(torch, own[2], undo)
    if own[1] != is_inference:
        undo.enter_context(torch.inference_mode(is_inference))
    undo.enter_context(torch.set_grad_enabled(has_grad))
    return undo


def _leave_autocast(torch: Any, blocks: int, undo: ExitStack) -> None:
    torch.clear_autocast_cache()  # of weights in one dtype, which the other side must not get
    undo.callback(torch.clear_autocast_cache)
    for _ in range(blocks):
        torch.autocast_decrement_nesting()
        undo.callback(torch.autocast_increment_nesting)
    if not hasattr(torch, "get_autocast_dtype"):  # before torch 2.4, each device has its own calls
        undo.callback(torch.set_autocast_enabled, torch.is_autocast_enabled())
        undo.callback(torch.set_autocast_cpu_enabled, torch.is_autocast_cpu_enabled())
        torch.set_autocast_enabled(False)
        torch.set_autocast_cpu_enabled(False)
        return
    for device, dtype in _USUAL_DTYPES.items():
        if torch.amp.is_autocast_available(device):
            undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            undo.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
            torch.set_autocast_enabled(device, False)
            torch.set_autocast_dtype(device, getattr(torch, dtype))
