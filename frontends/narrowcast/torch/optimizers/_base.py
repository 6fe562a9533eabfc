"""What the optimizers share: master weights, the step, and saving."""

import abc
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.amp.grad_scaler import OptState
from torch.nn import Parameter

from narrowcast.torch._callers import DCP, running
from narrowcast.torch._upload import is_capturing
from narrowcast.torch.optimizers import _loading, _sharded, _state
from narrowcast.torch.optimizers._plan import Form, Member, Plan, fingerprint
from narrowcast.torch.optimizers._settings import Row, Scaling, own_count, place_count
from narrowcast.torch.optimizers._state import COUNT, MASTER, Precision, State, stamp
from narrowcast.torch.tensor._dispatch import RoundedUpdateWarning
from narrowcast.torch.tensor._tensor import QuantizedTensor, is_quantized, local
from narrowcast_backends import dispatch
from narrowcast_core.checks import UnsupportedError, check_defaults
from narrowcast_core.numerics.adam import Settings

_EDITS = 8
"""So many steps in a row that find a quantized weight written to make a habit."""


def check_number(name: str, value: Any, below: float = float("inf")) -> None:
    """A tensor's value is not read, since that would wait for its device."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} must have one element; got shape {tuple(value.shape)}")
    elif not hasattr(value, "__float__") or not 0 <= value < below:
        raise ValueError(f"{name} must be a number, at least 0 and under {below}; got {value!r}")


class FusedOptimizer(torch.optim.Optimizer, abc.ABC):
    _step_supports_amp_scaling = True
    _OPTIONS: ClassVar[tuple[str, ...]]
    """The attributes that a copy needs."""
    capturable = False
    use_decoupled_grad = False
    _edits = 0

    def __init__(
        self, params: Any, defaults: dict[str, Any], precision: Precision, set_grad_none: Any
    ) -> None:
        if set_grad_none is not None:
            message = "set_grad_none is deprecated; pass set_to_none to zero_grad"
            warnings.warn(message, DeprecationWarning, stacklevel=3)
        self._precision, self.set_grad_none = precision, set_grad_none
        self.master_weights = precision.master_weights
        self._captured: list[Any] = []
        """What graphs read and write. It must not be freed, whatever takes its place."""
        super().__init__(params, defaults)
        self._trust_masters()

    @abc.abstractmethod
    def _check_group(self, group: Mapping[str, Any]) -> None: ...

    @abc.abstractmethod
    def _describe(self, group: Mapping[str, Any]) -> tuple[Form, Settings]:
        """The settings are as `Row` takes them."""

    def _check_capture(self) -> None:
        """Raises if a replay of the step would be wrong."""

    def _admit(self, group: Mapping[str, Any]) -> None:
        unknown = {name: (group.get(name, False), False) for name in ("amsgrad", "maximize")}
        check_defaults(type(self).__name__, **unknown)
        self._check_group(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As PyTorch's, once the group's options have been checked."""
        if isinstance(param_group, dict):
            self._admit(self.defaults | param_group)
        super().add_param_group(param_group)
        self._place_lr(self.param_groups[-1])

    def _place_lr(self, group: dict[str, Any]) -> None:
        """Where a replay will find it."""
        if self.capturable and group["params"] and not (first := group["params"][0]).is_meta:
            if not isinstance(lr := group["lr"], Tensor):
                _state.refuse_capture(first.device)
                group["lr"] = torch.full((), lr, dtype=torch.float32, device=first.device)
            elif lr.device != first.device:
                _state.refuse_capture(first.device)
                group["lr"] = lr.to(first.device)

    def _trust_masters(self) -> None:
        self._plan: tuple[Plan, list[Any]] | None = None
        self._stamps = {id(p): stamp(p) for p, state in self.state.items() if MASTER in state}

    def _follow(self, param: Tensor, state: State) -> bool:
        """Whether the weight had been written to."""
        if written := self._stamps.setdefault(id(param), now := stamp(param)) != now:
            _state.follow(param, state)
            self._stamps[id(param)] = now
        return written

    def _follow_edits(self, plan: Plan) -> None:
        written = [param for param, state in plan.mastered if self._follow(param, state)]
        quantized = any(map(is_quantized, written))
        self._edits = self._edits + 1 if quantized else 0
        if self._edits == _EDITS:
            warnings.warn(
                "quantized weights are written to between all steps. A write that moves a scale "
                "resets the master weight to the codes, so small steps are lost; "
                "edit optimizer.state[weight]['master_param'] instead",
                RoundedUpdateWarning,
                stacklevel=2,
            )

    @torch.no_grad()
    def _follow_all(self) -> None:
        for param, state in self.state.items():
            if MASTER in state:
                self._follow(param, state)

    def _gradient(self, param: Tensor) -> Tensor | None:
        grad = getattr(param, "decoupled_grad", None) if self.use_decoupled_grad else param.grad
        if grad is None:
            return None
        if type(grad) is not Tensor or grad.layout is not torch.strided:
            if _sharded.is_sharded(grad):
                grad = _sharded.part_for(param, grad)
            if isinstance(grad, QuantizedTensor):
                grad = grad.dequantize()
            elif not _state.is_plain(grad):
                _state.check_parameter(param)
                raise UnsupportedError(
                    f"{type(self).__name__} takes no sparse gradients, nor a tensor subclass's; "
                    "build the layer with sparse=False, or give it to torch.optim.SparseAdam"
                )
        param = local(param) if self.use_decoupled_grad else param
        if self.use_decoupled_grad and (grad.shape, grad.device) != (param.shape, param.device):
            raise ValueError(
                f"decoupled_grad is {tuple(grad.shape)} on {grad.device}, "
                f"and its parameter {tuple(param.shape)} on {param.device}"
            )
        return grad

    def _muster(self) -> tuple[list[Member], list[Tensor | None], list[Row]]:
        """The parameters that have a gradient or have had one, their gradients, and the rows."""
        rows: list[Row] = []
        members, grads, seen = [], [], set()
        found = [list(map(self._gradient, group["params"])) for group in self.param_groups]
        for group, gradients in zip(self.param_groups, found, strict=True):
            (form, settings), shared = self._describe(group), len(rows)
            advances = any(grad is not None for grad in gradients)
            count = group.setdefault(COUNT, 0)
            rows.append(Row(settings, group, advances))
            for param, grad in zip(group["params"], gradients, strict=True):
                state = self.state.get(param)
                if id(param) in seen or (grad is None and not state):
                    continue
                if state is None:
                    state = self.state[param]
                if type(param) is not Parameter:
                    state = _state.local_state(param, state)
                if form.moments and form.moments[0] not in state:
                    if grad is None:
                        continue
                    _state.refuse_capture(param.device)
                    if isinstance(count, Tensor) or count:
                        state[COUNT] = own_count(0)
                elif grad is None and advances and form.moments and COUNT not in state:
                    state[COUNT] = own_count(count)
                row = shared
                if COUNT in state:
                    row = len(rows)
                    rows.append(Row(settings, state, grad is not None))
                seen.add(id(param))
                members.append((param, state, form, row))
                grads.append(grad)
        return members, grads, rows

    def _prepare(
        self, members: list[Member], grads: list[Tensor | None], rows: int, guarded: bool
    ) -> Plan:
        context = dispatch.current(), rows, guarded
        if self._plan and self._plan[1] == [context, *fingerprint(members)]:
            plan = self._plan[0]
            if plan.admit(grads):
                return plan
        for param, state, form, _ in members:
            _state.complete(param, state, self._precision, form.moments)
        plan = Plan(members, grads, rows, guarded)
        plan.admit(grads)
        self._plan = plan, [context, *fingerprint(members)]
        return plan

    def _scaling(self, scaler: Any) -> Scaling:
        if scaler is None or not scaler.is_enabled():
            scale, found = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        else:
            record = scaler._per_optimizer_states[id(self)]
            unscaled = record["stage"] is OptState.UNSCALED
            flags = (
                record["found_inf_per_device"] if unscaled else scaler._check_inf_per_device(self)
            )
            scale = scaler._get_scale_async()
            found = sum(flag.to(scale.device, non_blocking=True) for flag in flags.values())
            scale = None if unscaled else scale
        if found is not None and self.use_decoupled_grad and not isinstance(found, Tensor):
            raise UnsupportedError(
                "a GradScaler looks for overflow in .grad, and no parameter has one; "
                "use use_decoupled_grad=False, or unscale and check the gradients yourself"
            )
        return Scaling(scale, found if isinstance(found, Tensor) else None)

    @_disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: Any = None) -> Any:
        """Takes one step. `scaler.step(optimizer)` needs no `grad_scaler`; neither waits."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._update(self._scaling(grad_scaler))
        return loss

    # A GradScaler that sees the last argument warns that it will stop passing it.
    step.__signature__ = inspect.signature(lambda self, closure=None, **options: None)  # type: ignore[attr-defined]

    def _update(self, scaling: Scaling) -> None:
        for group in self.param_groups:
            self._place_lr(group)
        first = next((group["params"][0] for group in self.param_groups if group["params"]), None)
        if capturing := first is not None and is_capturing(first.device):
            self._check_capture()
        priming = not self.state and running(DCP, "_init_optim_state")
        members, grads, rows = self._muster()
        if not any(row.advances for row in rows):
            return
        guarded = scaling.scale is not None or scaling.found_inf is not None
        plan = self._prepare(members, grads, len(rows), guarded)
        if priming:  # It wants only the state's shapes. A step would round the weights anew.
            self._trust_masters()
            return
        if capturing:
            self._captured += plan, [dict(x) for x in (*self.param_groups, *self.state.values())]
        self._follow_edits(plan)
        varying = (group[name] for group in self.param_groups for name in (COUNT, "lr"))
        if guarded or self.capturable or any(isinstance(x, Tensor) for x in varying):
            plan.matrix.advance_on_device(rows, scaling)
        else:
            plan.matrix.advance_on_host(rows)
        plan.run(grads)
        self._stamps.update([(id(param), stamp(param)) for param, _ in plan.mastered])

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Drops the gradients, unless `set_to_none=False`: the decoupled ones, if in use."""
        if self.set_grad_none is not None:
            if set_to_none not in (None, self.set_grad_none):
                raise ValueError(
                    f"zero_grad(set_to_none={set_to_none}) contradicts "
                    f"set_grad_none={self.set_grad_none}; leave the second out"
                )
            set_to_none = self.set_grad_none
        drop = set_to_none is None or set_to_none
        if not self.use_decoupled_grad:
            return super().zero_grad(drop)
        for param in (param for group in self.param_groups for param in group["params"]):
            if drop:
                param.decoupled_grad = None
            elif (grad := getattr(param, "decoupled_grad", None)) is not None:
                grad.detach().zero_()
        return None

    def state_dict(self) -> dict[str, Any]:
        """The state as it is stored: plain, contiguous tensors, which share no memory."""

        def tidy(_: Any, saved: dict[str, Any]) -> None:
            for theirs, ours in zip(saved["param_groups"], self.param_groups, strict=True):
                _loading.tidy_group(theirs, saved["state"], ours["params"])

        self._follow_all()
        with self.register_state_dict_post_hook(tidy, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state takes this optimizer's dtypes. If it does not fit, nothing is changed."""
        before, old = self.param_groups, self.state
        loaded: dict[Tensor, State] = {}

        @torch.no_grad()
        def read(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups = []
            for theirs, ours in _loading.pair_groups(saved, before):
                self._admit(ours | theirs)
                self._check_saved(theirs)
                count, states = _loading.read_group(
                    theirs, saved["state"], ours["params"], self._precision
                )
                loaded.update(states)
                kept = {name: ours[name] for name in self.defaults if name in ours}
                groups.append(kept | theirs | {COUNT: count})
                groups[-1].pop(_loading.DTYPES, None)
            return {"state": {}, "param_groups": groups}  # PyTorch would cast it to the weights'.

        @torch.no_grad()
        def install(_: Any) -> None:
            self.state.update(loaded)
            for group, was in zip(self.param_groups, before, strict=True):
                if not isinstance(was["lr"], Tensor):
                    group["lr"] = float(group["lr"])
                if self._captured:
                    self._keep_memory(group, was, old)
                self._place_lr(group)
            self._place_counts()
            self._trust_masters()

        with (
            self.register_load_state_dict_pre_hook(read),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _keep_memory(self, group: dict[str, Any], was: dict[str, Any], old: Any) -> None:
        """Moves a loaded group to where a graph will look. What it lacks starts afresh there."""
        for param in group["params"]:
            if live := old.get(param):
                new = self.state[param]
                if COUNT in live:
                    new.setdefault(COUNT, own_count(group[COUNT] if new else 0))
                moments = tuple(name for name in self._precision.moments if name in live)
                _state.complete(param, new, self._precision, moments)
                _state.assign(live, new)
                self.state[param] = live
        for name in "lr", COUNT:
            if isinstance(was.get(name), Tensor):
                group[name] = was[name].fill_(float(group[name]))

    def _place_counts(self) -> None:
        """So that a capture may follow a load."""
        if self.capturable and self.state:
            device = next(iter(self.state)).device
            for owner in *self.param_groups, *self.state.values():
                if COUNT in owner:
                    place_count(owner, device)

    @abc.abstractmethod
    def _check_saved(self, group: Mapping[str, Any]) -> None:
        """Raises unless a saved group is of this kind of optimizer."""

    def __getstate__(self) -> dict[str, Any]:
        self._follow_all()
        names = "_precision", "set_grad_none", "master_weights", *self._OPTIONS
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_captured", [])
        self._trust_masters()
