"""Seeded values for the fields that llama-server's request parser reads: usual, extreme and ill-typed."""

SAMPLERS = (
    *("dry", "top_k", "top_p", "top_n_sigma", "typ_p", "min_p", "temperature", "xtc", "infill"),
    *("penalties", "adaptive_p", "unknown"),
)
EXTREMES = (
    0,
    -1,
    -2,
    1,
    1e-45,
    1e-9,
    1e-4,
    0.999999,
    1000,
    -1000,
    2**31 - 1,
    2**31,
    -(2**31),
    2**63,
    1e38,
    1e308,
)
WRONG = (None, True, "1", "", [], [[]], [None], {}, {"a": 1}, 0.5)
FLAG = (True, False)
VALUES = {
    "temperature": (0, 1e-4, 0.7, 5, 1000, -1),
    "dynatemp_range": (0.5, 0.8, 1000),
    "dynatemp_exponent": (0, 1, 10),
    "top_k": (0, 1, 2, 40, 100_000),
    "top_p": (0, 0.1, 1),
    "min_p": (0, 0.5, 1),
    "typical_p": (0, 0.2, 1),
    "top_n_sigma": (0, 1e-9, 1, 1000),
    "xtc_probability": (0.5, 1),
    "xtc_threshold": (0, 0.1, 0.5),
    "min_keep": (0, 1, 100, 2**31 - 1),
    "repeat_last_n": (-1, 0, 1, 2**31 - 1),
    "repeat_penalty": (0.001, 1.1, 1000),
    "frequency_penalty": (-1000, 2, 1000),
    "presence_penalty": (-1000, 2, 1000),
    "dry_multiplier": (0.8, 1000),
    "dry_base": (0, 1, 1.75, 1000),
    "dry_allowed_length": (0, 1, 2),
    "dry_penalty_last_n": (-1, 1, 2**31 - 1),
    "dry_sequence_breakers": (["\n"], [""], ["a" * 40], ["é", " "]),
    "mirostat": (1, 2, 3),
    "mirostat_tau": (0, 5, 100),
    "mirostat_eta": (0, 0.1, 10),
    "adaptive_target": (0, 0.5, 1),
    "adaptive_decay": (0, 0.9, 1),
    "seed": (0, -1, 2**32, 2**63),
    "n": (2, 4, 5),
    "n_cmpl": (2, 4, 5),
    "id_slot": (-1, 0, 3, 4),
    "n_probs": (1, 5, 256),
    "logprobs": (True, 3),
    "top_logprobs": (0, 3),
    "post_sampling_probs": FLAG,
    "backend_sampling": FLAG,
    "ignore_eos": FLAG,
    "cache_prompt": FLAG,
    "return_tokens": FLAG,
    "return_progress": FLAG,
    "timings_per_token": FLAG,
    "n_keep": (-1, 10_000),
    "n_discard": (1, 10_000),
    "n_indent": (1, 10_000),
    "n_cache_reuse": (1, 256),
    "t_max_predict_ms": (1,),
    "speculative.n_max": (0, 16),
    "stream_options": ({"include_usage": True}, {"include_usage": 3}),
    "stop": ("e", ["es", "\n"], [""], ["本"], [1]),
    "lora": ([], [{"id": 7, "scale": 1}]),
    "reasoning_format": ("none", "deepseek", "unknown"),
    "reasoning_budget_tokens": (0, 1),
    "thinking_budget_tokens": (0, 1),
    "reasoning_budget_start_tag": ("yes", "1", ","),
    "reasoning_budget_end_tag": ("</think>", "x"),
    "reasoning_budget_message": ("Enough.",),
    "chat_template_kwargs": ({"enable_thinking": False}, {"enable_thinking": "no"}, {"messages": 1}),
    "add_generation_prompt": FLAG,
    "chat_format": (99,),
    "generation_prompt": ("x",),
    "preserved_tokens": (["<|im_start|>"], [""]),
    "grammar_lazy": FLAG,
    "grammar_triggers": ([{"type": 1, "value": "a"}], [{"type": 2, "value": "(["}]),
    "logit_bias": (
        *([[2, False]], {"2": -1e30}, [["yes", False], ["no", False]], [[10**6, 1]], {"": 1}, {"-1": 1}),
        *([[2, 10_000]], [[173, 10_000]], [[190, 10_000]], [[0, 10_000]], [["y" * 1000, -10_000]] * 50),
    ),
}
# Fields that do harm only together.
FAMILIES = (
    ("samplers", "top_k", "top_p", "min_p", "temperature"),
    ("samplers", "adaptive_target", "adaptive_decay", "min_p"),
    ("samplers", "top_n_sigma", "typical_p", "xtc_probability", "xtc_threshold", "min_keep"),
    ("temperature", "dynatemp_range", "dynatemp_exponent", "logit_bias", "samplers"),
    ("mirostat", "mirostat_tau", "mirostat_eta", "temperature", "logit_bias"),
    ("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "temperature", "logit_bias"),
    ("repeat_penalty", "frequency_penalty", "presence_penalty", "repeat_last_n", "logit_bias"),
    ("n", "id_slot", "cache_prompt", "stop"),
    ("n_probs", "post_sampling_probs", "backend_sampling", "logit_bias", "top_k"),
    ("reasoning_budget_tokens", "reasoning_budget_start_tag", "reasoning_budget_end_tag"),
)


def random_parameters(rng):
    names = [name for name in rng.choice(FAMILIES) if rng.random() < 0.75]
    return {name: _value(rng, name) for name in [*names, *rng.sample(list(VALUES), rng.randint(0, 3))]}


def _value(rng, name):
    roll = rng.random()
    if roll < 0.15:
        return rng.choice(WRONG if roll < 0.06 else EXTREMES)
    if name == "samplers":
        letters = "".join(rng.choices("dkypsmtxiea", k=rng.randint(0, 6)))
        return rng.choice([letters, rng.choices(SAMPLERS, k=rng.randint(0, 6))])
    return rng.choice(VALUES[name])
