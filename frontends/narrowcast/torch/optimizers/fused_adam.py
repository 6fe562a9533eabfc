"""Adam and AdamW."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._host import HOST
from narrowcast.torch.optimizers import _sharded, _state
from narrowcast.torch.optimizers._base import FusedOptimizer, check_number
from narrowcast.torch.optimizers._plan import Form
from narrowcast.torch.optimizers._state import COUNT, MASTER, SCALE, Precision, State
from narrowcast.torch.tensor._tensor import local
from narrowcast_core.checks import check_choice, check_defaults
from narrowcast_core.numerics import narrow
from narrowcast_core.numerics.adam import Settings

_MOMENTS = "exp_avg", "exp_avg_sq"
_MOMENT_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.uint8
_LOST_BELOW = {torch.bfloat16: 2.0**-14, torch.float16: 2.0**-17}
"""Half the spacing at 0.02, a usual weight. Adam's step is about its learning rate."""


class FusedAdam(FusedOptimizer):
    """AdamW, or Adam with `adam_w_mode=False`, in a launch for all the parameters that are alike.

    A quantized weight always has a master weight, and is quantized from it at each step.

    Args:
        capturable: keeps `lr` and the count on the device, so that a CUDA graph can replay a step.
        master_weights: keeps a master copy of bfloat16 and float16 weights too.
        master_weight_dtype: float32, or float16 with scales.
        exp_avg_dtype, exp_avg_sq_dtype: float32, bfloat16, float16 with scales, or uint8, which
            is FP8 with scales. The narrow ones are rounded at random, the same way in every run.
        use_decoupled_grad: reads `param.decoupled_grad`, which may have any dtype, for `.grad`.
        store_param_remainders: a bfloat16 weight's master is only the 16 bits that it lacks.
    """

    _OPTIONS = "adam_w_mode", "capturable", "use_decoupled_grad"

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
    ) -> None:
        check_defaults("FusedAdam", amsgrad=(amsgrad, False))
        check_choice("master_weight_dtype", master_weight_dtype, (torch.float32, torch.float16))
        moments = dict(zip(_MOMENTS, (exp_avg_dtype, exp_avg_sq_dtype), strict=True))
        for name, dtype in moments.items():
            check_choice(f"{name}_dtype", dtype, _MOMENT_DTYPES)
        self.adam_w_mode, self.capturable = bool(adam_w_mode), bool(capturable)
        self.use_decoupled_grad = bool(use_decoupled_grad)
        exact = master_weights and master_weight_dtype is torch.float32
        remainders = bool(store_param_remainders and exact)
        precision = Precision(moments, bool(master_weights), master_weight_dtype, remainders)
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(
            params, defaults | {"weight_decay": weight_decay}, precision, set_grad_none
        )
        self._warn_of_lost_steps()

    @property
    def master_weight_dtype(self) -> torch.dtype:
        """How master weights are stored."""
        return self._precision.master_dtype

    @property
    def exp_avg_dtype(self) -> torch.dtype:
        """How the first moment is stored."""
        return self._precision.moments["exp_avg"]

    @property
    def exp_avg_sq_dtype(self) -> torch.dtype:
        """How the second moment is stored."""
        return self._precision.moments["exp_avg_sq"]

    @property
    def store_param_remainders(self) -> bool:
        """Whether a bfloat16 weight's master is only the bits that it lacks."""
        return self._precision.remainders

    def _warn_of_lost_steps(self) -> None:
        for group in self.param_groups:
            trained = (p for p in group["params"] if p.requires_grad)
            bare = {p.dtype for p in trained if not self._precision.of_master(p)}
            for dtype, least in _LOST_BELOW.items():
                if dtype in bare and 0 < group["lr"] < least:
                    warnings.warn(
                        f"at lr={float(group['lr']):g}, most steps of a {dtype} weight are rounded "
                        "away; pass master_weights=True (in bfloat16, store_param_remainders=True "
                        "halves their memory)",
                        RuntimeWarning,
                        stacklevel=3,
                    )
                    return

    def _check_group(self, group: Mapping[str, Any]) -> None:
        for name in "lr", "eps", "weight_decay":
            check_number(name, group[name])
        if not hasattr(betas := group["betas"], "__len__") or len(betas) != 2:
            raise ValueError(f"betas must be a pair of numbers; got {betas!r}")
        for beta in betas:
            check_number("each of betas", beta, below=1)

    def _check_saved(self, group: Mapping[str, Any]) -> None:
        if "betas" not in group:
            raise ValueError("the state dict is not an Adam optimizer's: its groups have no betas")
        decoupled = group.get("decoupled_weight_decay", self.adam_w_mode)
        if group.get("weight_decay") and decoupled != self.adam_w_mode:
            raise ValueError(
                f"the state dict is {'AdamW' if decoupled else 'Adam'}'s, whose weight decay "
                f"differs; build this optimizer with adam_w_mode={decoupled}"
            )

    def _check_capture(self) -> None:
        if not self.capturable:
            raise RuntimeError(
                "a CUDA graph would replay this step's count and learning rate for ever; "
                "build FusedAdam with capturable=True"
            )

    def _describe(self, group: Mapping[str, Any]) -> tuple[Form, Settings]:
        beta1, beta2 = map(float, group["betas"])
        corrected, decay = bool(group["bias_correction"]), float(group["weight_decay"])
        settings = Settings(
            lr=group["lr"],
            correction1=beta1 * corrected,
            correction2=beta2 * corrected,
            penalty=0.0 if self.adam_w_mode else decay,
            decay=decay if self.adam_w_mode else 0.0,
            beta1=beta1,
            gain1=1 - beta1,
            beta2=beta2,
            gain2=1 - beta2,
            eps=group["eps"],
        )
        return Form("adam", _MOMENTS, not self.adam_w_mode), settings

    def _state_of(self, param: Tensor) -> State:
        if param not in self.state and not any(
            param is other for group in self.param_groups for other in group["params"]
        ):
            raise ValueError("this optimizer does not hold that parameter")
        return _state.local_state(param, self.state[param])

    def _named(self, param: Tensor, state_name: str) -> State:
        if state_name not in (state := self._state_of(param)):
            check_choice("state_name", state_name, (*_MOMENTS, MASTER))
        _state.complete(param, state, self._precision, _MOMENTS)
        if state_name not in state:
            raise ValueError("this parameter has no master_param; pass master_weights=True")
        self._follow(param, state)
        return state

    @torch.no_grad()
    def initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        """Gives `param` zero moments and a new master weight, as its first step otherwise does."""
        how, state = self._precision, self._state_of(param)
        if store_param_remainders is not None:
            how = how._replace(remainders=bool(store_param_remainders))
        if not self._captured:
            state.clear()
        new: State = {COUNT: torch.zeros_like(state[COUNT])} if COUNT in state else {}
        _state.complete(local(param), new, how, _MOMENTS)
        _state.assign(state, new)
        self._plan = None
        self._stamps[id(param)] = _state.stamp(param)

    @torch.no_grad()
    def get_unscaled_state(self, param: Tensor, state_name: str) -> Tensor:
        """`exp_avg`, `exp_avg_sq` or `master_param`, as float32; a remainder, as its int16.

        Any other key of `state[param]` comes as it is stored, since Megatron-LM asks for them all.
        """
        state = self._named(param, state_name)
        stored: Tensor = state[state_name]
        if state_name not in (*_MOMENTS, MASTER):
            return stored
        values = stored if stored.dtype is torch.int16 else _state.read(state, state_name)
        return _sharded.like(param, values)

    @torch.no_grad()
    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        """Stores what `get_unscaled_state` is to give. The next step carries it to the weight.

        Scales are fitted to the values that are stored, so setting a `_scale` key changes nothing.
        """
        state = self._named(param, state_name)
        if state_name.endswith(SCALE):
            return
        if state_name == COUNT:
            state[COUNT].fill_(unscaled_state.reshape(()))
            return
        dtype, given = state[state_name].dtype, unscaled_state.to(param.device)
        if given.shape != param.shape or not (
            given.is_floating_point() or given.dtype is dtype is torch.int16
        ):
            raise ValueError(
                f"{state_name} takes floating-point values of shape {tuple(param.shape)}; "
                f"got {given.dtype} {tuple(given.shape)}"
            )
        param, given = local(param), _sharded.part_for(param, given)
        if dtype is not torch.int16:
            new = _state.encode(state_name, given, dtype)
        elif given.dtype is torch.int16:
            new = {MASTER: given}
        else:  # The weight is the master's upper half.
            weight, remainder = narrow.split(HOST, given.float())
            param.copy_(weight)
            new = {MASTER: remainder}
        _state.assign(state, new)
