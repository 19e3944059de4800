import random

from prometheus_client import CollectorRegistry, Counter, Histogram

from gateway.telemetry.metrics import SECONDS
from gateway.telemetry.tallies import FastCounter, FastHistogram


def samples(family):
    found = (sample for each in family.collect() for sample in each.samples)
    return {
        (each.name, *sorted(each.labels.items())): each.value for each in found if "created" not in each.name
    }


def test_they_give_the_samples_that_the_librarys_own_would():
    chance, registry = random.Random(1), CollectorRegistry()
    spread, tally = FastHistogram("wait", "", SECONDS), FastCounter("tokens", "", ["model"])
    histogram = Histogram("wait", "", ["model"], registry=registry, buckets=SECONDS)
    counter = Counter("tokens", "", ["model"], registry=registry)
    for value in (0, *SECONDS, *(chance.expovariate(0.005) for _ in range(200))):
        model = chance.choice("ab")
        spread.observe(model, value)
        histogram.labels(model).observe(value)
        tally.counts[model,] += int(value)
        counter.labels(model).inc(int(value))
    assert samples(spread) == samples(histogram) and samples(tally) == samples(counter)
