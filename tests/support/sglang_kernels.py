"""Plain torch in place of the GPU kernels that SGLang has no CPU version of.

Each public function adapts a server's process before it starts. The scheduler, the radix cache and
the pools stay SGLang's own. SGLang lacks CPU kernels for Mamba, and its `torch_native` back end
mishandles windows and MLA's first prefill.
"""

import os
from itertools import pairwise

import torch
from torch.nn import functional


def _convolve(x, state, weight, bias):
    """`x` is (channels, tokens). `state` holds the tokens before it, and is moved on."""
    padded = torch.cat([state.to(x.dtype), x], dim=1)
    state.copy_(padded[:, -state.shape[1] :])
    return functional.silu(functional.conv1d(padded, weight[:, None], bias, groups=len(weight)))


def _causal_conv1d_fn(
    x, weight, bias, *, conv_states, has_initial_state, cache_indices, query_start_loc, **_
):
    parts = []
    for row, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        state = conv_states[int(cache_indices[row])]
        if has_initial_state is None or not has_initial_state[row]:
            state.zero_()
        parts.append(_convolve(x[:, start:end], state, weight, bias))
    return torch.cat(parts, dim=1).T.contiguous().T


def _causal_conv1d_update(x, conv_states, weight, bias, _activation, *, conv_state_indices):
    rows = zip(x, conv_state_indices.tolist(), strict=True)
    return torch.stack(
        [_convolve(row[:, None], conv_states[slot], weight, bias)[:, 0] for row, slot in rows]
    )


def _step(state, x, dt, a, b, c, d):
    """One token of Mamba-2: the next state, (heads, width, size), and the output."""
    b, c = (each.repeat_interleave(len(x) // len(each), dim=0)[:, None] for each in (b, c))
    state = state * (dt * a).exp()[:, None, None] + (dt[:, None] * x)[..., None] * b
    return state, (state * c).sum(-1) + d[:, None] * x


def _chunk_scan(x, dt, a, b, c, *, chunk_size, cu_seqlens, initial_states, out, **named):
    """The states before each chunk of the batch, after each sequence, and at the tracked ends."""
    dt = functional.softplus(dt[0] + named["dt_bias"])
    before, after, last = [], [], []
    for row, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        state = torch.zeros(*x.shape[2:], b.shape[-1])
        if initial_states is not None:
            state = initial_states[row]
        for t in range(start, end):
            before.append(state)
            state, out[0, t] = _step(state, x[0, t], dt[t], a, b[0, t], c[0, t], named["D"])
            after.append(state)
        last.append(state)
    ends, tracked = named["track_end_locs"], None
    if ends is not None and len(ends):
        tracked = torch.stack([after[end - 1] for end in ends.tolist()])[None]
    return torch.stack(before[::chunk_size])[None], torch.stack(last), tracked


def _state_update(states, x, dt, a, b, c, d, *, dt_bias, state_batch_indices, out, **_):
    dt = functional.softplus(dt + dt_bias)[..., 0]
    for row, slot in enumerate(state_batch_indices.tolist()):
        states[slot], out[row] = _step(
            states[slot], x[row], dt[row], a[:, 0, 0], b[row], c[row], d[:, 0]
        )


def _track_states(conv_states, ssm_states, sources, mask, targets, _batch_size, **_):
    for states in (conv_states, ssm_states):
        states[targets[mask]] = states[sources[mask]]


def mamba():
    from sglang.srt.arg_groups import mamba_hook
    from sglang.srt.layers.attention import hybrid_linear_attn_backend
    from sglang.srt.layers.attention.mamba import mamba as mixer

    mixer.causal_conv1d_fn = mixer.causal_conv1d_fn_triton = _causal_conv1d_fn
    mixer.causal_conv1d_update = mixer.causal_conv1d_update_triton = _causal_conv1d_update
    mixer.mamba_chunk_scan_combined = _chunk_scan
    mixer.selective_state_update = _state_update
    hybrid_linear_attn_backend.track_mamba_states_if_needed = _track_states
    # Pages of several tokens need snapshots of the state, which the kernels above now take.
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True


def absorbed_attention():
    """A first prefill would expand the latents, and `torch_native` then mixes up the widths."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    absorbed = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: absorbed)


def window_slots():
    """`torch_native` writes a window's KV at its own pool's slots, but reads at the full pool's."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    def translating(attend):
        def attend_to_window(self, query, out, keys, values, slots, *more, **named):
            if named["sliding_window_size"]:
                slots = self.token_to_kv_pool.full_to_swa_index_mapping[slots]
            return attend(self, query, out, keys, values, slots, *more, **named)

        return attend_to_window

    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        setattr(TorchNativeAttnBackend, name, translating(getattr(TorchNativeAttnBackend, name)))


def unpinned_memory():
    """LoRA and Mamba ask for page-locked tensors, which torch refuses without a GPU."""

    def unpinned(make):
        return lambda *args, pin_memory=False, **named: make(*args, **named)

    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor


def new_queries_only():
    """For benchmarks: `torch_native` attends from cached tokens too, as no GPU back end does."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    whole = TorchNativeAttnBackend._run_sdpa_forward_extend

    def extend(self, query, out, keys, values, slots, rows, lengths, cached, *more, **named):
        if len(rows) > 1 or not cached[0] or named["sliding_window_size"]:
            return whole(
                self, query, out, keys, values, slots, rows, lengths, cached, *more, **named
            )
        own = slots[rows[0], : lengths[0]]
        sees = torch.ones(len(query), len(own), dtype=torch.bool).tril(int(cached[0]))
        by_head = (each.transpose(0, 1)[None] for each in (query, keys[own], values[own]))
        attended = functional.scaled_dot_product_attention(
            *by_head, sees, scale=named["scaling"], enable_gqa=named["enable_gqa"]
        )
        return out.copy_(attended[0].transpose(0, 1))

    TorchNativeAttnBackend._run_sdpa_forward_extend = extend


def every_core():
    """For benchmarks: the tests' servers are forked from a process with one thread."""
    torch.set_num_threads(len(os.sched_getaffinity(0)))
