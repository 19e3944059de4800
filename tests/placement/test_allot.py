import random
from itertools import combinations

from gateway.placement.allot import Claim, allot


def test_models_that_fit_together_at_their_smallest_still_do_at_their_portions():
    for seed in range(300):
        pick = random.Random(seed).randint
        claims = [Claim(name, least := pick(1, 900), least + pick(0, 2000), ("gpu",)) for name in "abcde"]
        portions = allot(claims, {"gpu": 1000}, {"gpu": 10}, None)
        assert all(portions[each.name].size >= each.least for each in claims if each.name in portions)
        for company in (group for count in range(2, 6) for group in combinations(claims, count)):
            if sum(each.least + 10 for each in company) < 1000:
                assert sum(portions[each.name].size + 10 for each in company) <= 1000, seed


def test_a_model_without_company_is_not_limited_and_replicas_are_company():
    lone, twice = Claim("a", 100, 5000, ("gpu",)), Claim("b", 100, 5000, ("gpu",), replicas=2)
    assert allot([lone], {"gpu": 1000}, {"gpu": 0}, None) == {}
    assert 490 < allot([lone, twice], {"gpu": 1000}, {"gpu": 0}, 1)["b"].size <= 500
