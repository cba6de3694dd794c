"""Two small tasks for lm-eval that need no data set, and that even a small model often gets right.

One has short questions, and the other answers of several steps. The word lists are model-written. An answer counts if
all of it is the model's greedy continuation.
"""

import json
import random
from pathlib import Path

import yaml

_CAPITALS = """Spain Madrid, Italy Rome, Germany Berlin, Japan Tokyo, China Beijing, Russia Moscow, Egypt Cairo,
Greece Athens, Portugal Lisbon, Austria Vienna, Poland Warsaw, Norway Oslo, Sweden Stockholm, Finland Helsinki,
Denmark Copenhagen, Ireland Dublin, Belgium Brussels, Hungary Budapest, Turkey Ankara, Iran Tehran, Iraq Baghdad,
Syria Damascus, Lebanon Beirut, Jordan Amman, Thailand Bangkok, Vietnam Hanoi, Indonesia Jakarta, Pakistan Islamabad,
Afghanistan Kabul, Nepal Kathmandu, Bangladesh Dhaka, Kenya Nairobi, Ghana Accra, Libya Tripoli, Cuba Havana,
Peru Lima, Chile Santiago, Venezuela Caracas, Canada Ottawa,
Australia Canberra, Romania Bucharest, Bulgaria Sofia, Serbia Belgrade, Croatia Zagreb,
Iceland Reykjavik, Scotland Edinburgh, Wales Cardiff, England London, Uganda Kampala, Senegal Dakar"""
_OPPOSITES = """good bad, high low, fast slow, rich poor, old young, long short, strong weak, happy sad, light dark,
wet dry, hard soft, full empty, early late, true false, left right, up down, black white, day night, love hate,
war peace, north south, east west, win lose, buy sell, push pull, open closed, thick thin, clean dirty, loud quiet,
deep shallow, wide narrow, inside outside, before after, above below, male female, yes no, top bottom, front back,
first last, more less, best worst, friend enemy, success failure, positive negative, public private, summer winter"""
_PAST = """eat ate, see saw, run ran, sing sang, write wrote, drink drank, swim swam, fly flew, drive drove,
speak spoke, take took, give gave, come came, think thought, buy bought, bring brought, teach taught, catch caught,
sleep slept, feel felt, leave left, meet met, sit sat,
stand stood, find found, make made, tell told, sell sold, win won, lose lost,
fall fell, grow grew, know knew, throw threw, draw drew, break broke, choose chose, ride rode, wear wore, build built,
send sent, spend spent, pay paid, fight fought, hide hid, begin began, forget forgot, steal stole, walk walked"""
_PATTERNS = {
    "The capital of France is Paris. The capital of {} is": _CAPITALS,
    "The opposite of hot is cold. The opposite of {} is": _OPPOSITES,
    "Today I go, yesterday I went. Today I {}, yesterday I": _PAST,
}
_NAMES = ["Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Julia", "Peter"]
_THINGS = ["ball", "book", "cup", "pen", "hat", "key", "coin", "ring", "map", "lamp"]
_COLOURS = ["red", "blue", "green", "black", "white", "yellow"]


def questions() -> list[tuple[str, str]]:
    found = []
    for pattern, pairs in _PATTERNS.items():
        found += [(pattern.format(asked), answer) for asked, answer in map(str.split, pairs.split(","))]
    draw = random.Random(0)
    for _ in range(50):
        one, other = draw.sample(_NAMES, 2)
        giver, taker = draw.sample([one, other], 2)
        found.append((f"When {one} and {other} met, {giver} gave a {draw.choice(_THINGS)} to", taker))
    for _ in range(55):
        start = draw.randint(1, 40)
        step = draw.choice([1, 2, 10])
        found.append((", ".join(str(start + step * place) for place in range(3)) + ",", str(start + 3 * step)))
    return found


def questions_of_several_steps() -> list[tuple[str, str]]:
    """Each after two worked ones. A later step needs the result of an earlier one."""
    draw = random.Random(0)

    def lookup() -> tuple[str, str]:
        names, things, colours = (draw.sample(words, 2) for words in (_NAMES, _THINGS, _COLOURS))
        facts = [f"{name} has the {thing}." for name, thing in zip(names, things, strict=True)]
        facts += draw.sample([f"The {thing} is {colour}." for thing, colour in zip(things, colours, strict=True)], 2)
        asked = draw.randrange(2)
        return f"{' '.join(facts)} So {names[asked]}'s", f"{things[asked]} is {colours[asked]}"

    def total() -> tuple[str, str]:
        a, b, c = (draw.randint(1, 9) for _ in range(3))
        return f"Add {a}, {b} and {c}:", f"{a} + {b} = {a + b}, {a + b} + {c} = {a + b + c}"

    found = []
    for make in [lookup] * 25 + [total] * 35:
        *worked, (question, answer) = make(), make(), make()
        found.append(("".join(f"{asked} {said}.\n" for asked, said in worked) + question, answer))
    return found


def write_tasks(folder: Path) -> list[Path]:
    return [_write_task(folder, "basics", questions()), _write_task(folder, "steps", questions_of_several_steps())]


def _write_task(folder: Path, name: str, pairs: list[tuple[str, str]]) -> Path:
    rows = "".join(json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in pairs)
    (folder / f"{name}.jsonl").write_text(rows)
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str((folder / f"{name}.jsonl").resolve())}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "question",
        "doc_to_target": " {{answer}}",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
    return folder / f"{name}.yaml"
