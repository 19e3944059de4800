"""Fits one model into given room: on which GPUs, with how much context, and what spills to the CPU."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gateway.config import flags
from gateway.core.model import Kind
from gateway.placement import footprint
from gateway.placement.command import CONTEXT_STEP, Launch
from gateway.placement.context import SMALLEST, USEFUL, promised_need
from gateway.placement.place import HOST, Shares, charged, on_gpus

ENOUGH = 0.9  # of the longest context. For less than the rest, a model does not take one more GPU
_GUESSES = 6


@dataclass(frozen=True, slots=True)
class Fit:
    """A launch, and the memory that it takes on each device."""

    launch: Launch
    shares: Shares


@dataclass(frozen=True, slots=True)
class Wish:
    """The launch that a model would like, and how far its settings let that be cut down."""

    launch: Launch  # at its largest context, and on no GPU yet
    floor: int  # the context that it gets even at the cost of the margin
    explicit: bool  # the context is the user's
    gpus: dict[str, str]  # that it may use, from our names to its build's

    @property
    def least(self) -> int:
        """The context below which it would rather spill."""
        useful = flags.number(self.launch.args, flags.FIT_CONTEXT) or USEFUL
        return self.launch.context if self.explicit else min(useful, self.launch.context)

    @property
    def may_spill(self) -> bool:
        args = self.launch.args
        placed = flags.value(args, flags.GPU_LAYERS) not in (None, "auto", "-1")
        return not (placed or flags.has(args, flags.CPU_TENSORS) or flags.value(args, flags.FIT) == "off")

    @property
    def takes_all(self) -> bool:
        """Whether `args` name its GPUs, or count on their order."""
        args = self.launch.args
        across = flags.value(args, flags.SPLIT_MODE) in ("row", "tensor")
        return across or flags.has(args, flags.DEVICE + flags.TENSOR_SPLIT + flags.MAIN_GPU)

    def on(self, cards: Sequence[str], room: Mapping[str, int], **changes: int) -> Launch:
        launch = replace(self.launch, gpus=tuple(self.gpus[card] for card in cards), **changes)  # type: ignore[arg-type]
        by_layers = flags.value(launch.args, flags.SPLIT_MODE) != "none"
        if len(cards) > 1 and by_layers and not flags.has(launch.args, flags.TENSOR_SPLIT):
            return replace(launch, split=footprint.balance(launch, [room[card] for card in cards]))
        return launch


@dataclass(frozen=True, slots=True)
class Fitter:
    wish: Wish
    measure: Callable[[Launch], Awaitable[Shares]]
    cards: tuple[str, ...]  # the best first
    room: Mapping[str, int]
    margin: Mapping[str, int]  # left free by what we choose, for the driver and for work
    unified: frozenset[str]
    portion: int | None = None  # of memory, for a model with company

    async def fit(self) -> Fit:
        """The best that fits, or else the smallest that was tried."""
        if not self.cards:
            return await self._on_host()
        wish, best = self.wish, None
        for cards in self._groups():
            found = await self._whole(cards)
            if found and (best is None or found.launch.n_ctx * ENOUGH > best.launch.n_ctx):
                best = found
            if best and (self.portion is not None or best.launch.n_ctx >= wish.launch.n_ctx * ENOUGH):
                break
        best = best or await (self._spilled(cards) if wish.may_spill else self._cramped(cards))
        if wish.may_spill and (best.launch.spilled or self._slack(best, 0) < 0):
            return best
        # Weights in system memory are a mapped file, which runs even where they do not all fit.
        over = charged(best.shares, self.unified)[HOST] - self.room[HOST]
        return replace(best, shares=best.shares | {HOST: max(best.shares[HOST] - max(over, 0), 0)})

    async def with_mtp(self, plain: Fit) -> Fit:
        """The fit with the model's MTP head, unless that would spill or cost over half of the context."""
        if plain.launch.spilled:
            return plain
        fitter = replace(self, wish=replace(self.wish, launch=replace(self.wish.launch, mtp=True)))
        fit = await fitter.fit()
        whole = not fit.launch.spilled and self._slack(fit, 0) > 0
        return fit if whole and 2 * fit.launch.n_ctx >= plain.launch.n_ctx else plain

    def _groups(self) -> Iterator[tuple[str, ...]]:
        """Ever more cards, as far as `args` allow."""
        launch = self.wish.launch
        if flags.value(launch.args, flags.SPLIT_MODE) == "none" and not self.wish.takes_all:
            yield self.cards[:1]
            return
        weights = sum(layer.weights for layer in launch.model.shape.layers) if self.wish.may_spill else 0
        for count in () if self.wish.takes_all else range(1, len(self.cards)):
            if sum(self.room[card] for card in self.cards[:count]) > weights:
                yield self.cards[:count]
        yield self.cards

    async def _whole(self, cards: tuple[str, ...]) -> Fit | None:
        """With nothing spilled."""
        wish = self.wish
        found = None
        if not wish.explicit:
            lowest = wish.least if cards else min(SMALLEST, wish.least)
            found = await self._most(
                lowest, wish.launch.context, CONTEXT_STEP, lambda n: self._at(cards, context=n)
            )
        if found is None or found.launch.context < wish.floor:
            promised = await self._at(cards, context=max(wish.floor, wish.least) if cards else wish.floor)
            if self._slack(promised, 0 if wish.floor >= promised.launch.context else 0.5) >= 0:
                return promised
        return found

    async def _cramped(self, cards: tuple[str, ...]) -> Fit:
        """For a model that `args` keep from spilling."""
        fit = await self._at(cards, context=self.wish.least)
        while self._slack(fit, 0) < 0 and not self.wish.explicit and fit.launch.context > SMALLEST:
            fit = await self._at(cards, context=max(fit.launch.context // 2, SMALLEST))
        return fit

    async def _spilled(self, cards: tuple[str, ...]) -> Fit:
        """As `--fit` does: first the experts, which few tokens use, and then whole layers."""
        layers, context = self.wish.launch.model.shape.layers, self.wish.least
        count = len(layers)
        experts = count if any(layer.experts for layer in layers) else 0

        def keeping_experts(kept: int) -> Awaitable[Fit]:
            return self._at(cards, context=context, cpu_experts=count - kept)

        def keeping_layers(kept: int) -> Awaitable[Fit]:
            return self._at(cards, context=context, cpu_experts=experts, cpu_layers=count + 1 - kept)

        found = await self._most(0, count, 1, keeping_experts) if experts else None
        found = found or await self._most(1, count + 1, 1, keeping_layers)
        return found or await self._at((), context=context, cpu_layers=count + 1)

    async def _on_host(self) -> Fit:
        wish, room = self.wish, self.room[HOST]
        found = await self._whole(())
        if found and found.launch.context >= wish.floor:
            return found
        floor = await self._at((), context=wish.floor)
        # A compute buffer takes system memory only as far as it is used.
        if promised_need(wish.launch.model.card, wish.floor, wish.launch.slots) <= room:
            return replace(floor, shares={HOST: room})
        return found or floor

    async def _at(self, cards: tuple[str, ...], **changes: int) -> Fit:
        launch = self.wish.on(cards, {card: self.room[card] - self.margin[card] for card in cards}, **changes)
        return Fit(launch, await self.measure(launch))

    def _slack(self, fit: Fit, margins: float = 1) -> float:
        """Bytes to spare on the tightest device. The host counts where it runs the model or is the GPU."""
        taken, gpus = charged(fit.shares, self.unified), on_gpus(fit.shares)
        if gpus and self.unified.isdisjoint(gpus):
            del taken[HOST]
        spare = [self.room[name] - self.margin[name] * margins - size for name, size in taken.items()]
        if self.portion is not None and margins == 1 and not fit.launch.spilled:
            spare.append(self.portion - sum((gpus or fit.shares).values()))
        return min(spare)

    async def _most(
        self, low: int, high: int, step: int, attempt: Callable[[int], Awaitable[Fit]]
    ) -> Fit | None:
        """The largest number from `low` to `high` that fits. Memory is nearly linear, so few guesses do."""
        if self._slack(over := await attempt(high)) >= 0:
            return over
        if self._slack(under := await attempt(low)) < 0:
            return None
        for misses in range(_GUESSES):
            # Each further guess aims lower, or on a curve all of them might be a little too high.
            spare, lack = self._slack(under), -self._slack(over) * 2 ** max(misses - 1, 0)
            guess = int(low + (high - low) * spare / (spare + lack)) // step * step
            if guess <= low + low // 100:
                break
            if self._slack(fit := await attempt(guess)) >= 0:
                low, under = guess, fit
            else:
                high, over = guess, fit
        return under


def advice(wish: Wish) -> str:
    """What to change for a model that does not fit."""
    ways = ["lower `context`" if wish.launch.shared_kv else "lower `context` or `slots`"] * wish.explicit
    if wish.launch.model.card.kind is Kind.CHAT and wish.explicit and not wish.launch.shared_kv:
        ways.append("set `shared_kv: true`")
    if wish.gpus and not wish.may_spill:
        ways.append("take the offload flags out of `args` so that it can spill to the CPU")
    text = ", or ".join([*ways, "use a smaller quantization"])
    return text[0].upper() + text[1:]
