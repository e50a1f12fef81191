"""The training script that `suregrad run` is given: script.py CASE {wrong,sound} STEPS."""

import sys

from mistakes import CASES

if __name__ == "__main__":
    name, variant, steps = sys.argv[1:]
    CASES[name].build(wrong=variant == "wrong").train(int(steps))
