"""The flags that make a chat model fast when its `args` are silent: speculation, and the size of a batch."""

from gateway.config import flags
from gateway.core.model import Kind
from gateway.placement.command import Launch

# The one kind of n-gram lookup that keeps nothing between requests. ngram-mod has one table for all of them
# and the ngram-map kinds one for each slot, so a key could time what another key had sent.
NGRAMS = "ngram-simple"
MTP = "draft-mtp"
PLAIN_DRAFT = "draft-simple"
# Tokens that must repeat earlier text, and tokens that are then guessed. A shorter match misleads in lists.
MATCHED, DRAFTED = 12, 23
MTP_DRAFTED = 3  # llama.cpp's default
PHYSICAL_BATCH = 512  # likewise
BATCH_PER_CORE, LEAST_BATCH = 32, 128
# Builds without this flag, such as 9222, give drafted tokens no logprobs, and no request can turn drafts off.
SINCE_V1 = "--spec-draft-sampling"


def may_use_mtp(launch: Launch) -> bool:
    """Whether the model has a head of its own for drafting, which the planner then tries to fit."""
    return _is_ours(launch) and bool(launch.model.shape.mtp_layers) and MTP in launch.build.speculations


def speculation(launch: Launch) -> list[str]:
    """The kinds that the gateway turns on."""
    if not _is_ours(launch):
        return []
    return [NGRAMS] * (NGRAMS in launch.build.speculations) + [MTP] * launch.mtp


def drafted(launch: Launch) -> int:
    """The most tokens that one slot adds to a batch and to the cache on trial."""
    kinds = speculation(launch)
    given = flags.number(launch.args, flags.NGRAM_DRAFTED) or DRAFTED
    return max(given * (NGRAMS in kinds), MTP_DRAFTED * (MTP in kinds))


def outputs(launch: Launch) -> int | None:
    """The most tokens of a batch that the server keeps logits for, where that is known."""
    known = SINCE_V1 in launch.build.flags and not _drafts_by_args(launch)
    return launch.slots * (1 + drafted(launch)) if known else None


def batch(launch: Launch, cores: int) -> int | None:
    """The tokens that are read between two tokens of a stream beside them. None leaves llama.cpp's 2,048.

    A GPU is through those in a moment, and layers or experts that it lacks room for are copied to it once
    for each batch, so only a model on the CPU gets fewer.
    """
    args, shape = launch.args, launch.model.shape
    if launch.model.card.kind is not Kind.CHAT or launch.gpus or launch.build.scalar:
        return None
    if flags.has(args, flags.BATCH + flags.PHYSICAL_BATCH) or _drafts_by_args(launch):
        return None
    # A projector may cut an image down to the batch, and a small batch leaves each expert too few tokens.
    wide = launch.projector or flags.has(args, flags.PROJECTOR) or any(each.experts for each in shape.layers)
    size = PHYSICAL_BATCH if wide or launch.slots == 1 else min(BATCH_PER_CORE * cores, PHYSICAL_BATCH)
    # The server fails if the drafts of all slots do not fit one batch.
    return max(size, LEAST_BATCH, launch.slots * (drafted(launch) + 1))


def tuning_flags(launch: Launch, cores: int) -> list[str]:
    """They go before the model's `args`, of which llama-server takes the last."""
    words: list[object] = []
    if kinds := speculation(launch):
        words += ["--spec-type", ",".join(kinds)]
    if _is_plain_draft(launch):  # newer builds would load it, and not use it
        words += ["--spec-type", PLAIN_DRAFT]
    for names, size in ((flags.NGRAM_MATCHED, MATCHED), (flags.NGRAM_DRAFTED, DRAFTED)):
        if NGRAMS in kinds and not flags.has(launch.args, names):
            words += [names[0], size]
    if tokens := batch(launch, cores):
        words += ["--batch-size", tokens]
    return [str(word) for word in words]


def _is_ours(launch: Launch) -> bool:
    """Whether speculation is the gateway's to choose, and the drafts of all slots would fit a batch."""
    if launch.model.card.kind is not Kind.CHAT or launch.speculate is False or _drafts_by_args(launch):
        return False
    if not (launch.speculate or SINCE_V1 in launch.build.flags):
        return False
    each = 1 + (flags.number(launch.args, flags.NGRAM_DRAFTED) or DRAFTED)
    return launch.slots * each <= min(flags.number(launch.args, flags.BATCH) or 2048, launch.cache)


def _drafts_by_args(launch: Launch) -> bool:
    return flags.has(launch.args, flags.SPECULATION + flags.DRAFT + flags.HUB_DRAFT)


def _is_plain_draft(launch: Launch) -> bool:
    """Whether `args` name a whole model as a draft, but no kind. llama.cpp recognizes a head by itself."""
    if not (draft := launch.draft) or flags.has(launch.args, flags.SPECULATION):
        return False
    is_head = draft.shape.mtp_layers or draft.card.architecture in ("dflash", "eagle3")
    return not is_head and PLAIN_DRAFT in launch.build.speculations
