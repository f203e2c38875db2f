"""Counts the instructions of a kernel's main loop, in what nvdisasm prints."""

import math
import re
from itertools import pairwise

INSTRUCTION = re.compile(r"\s*/\*\w+\*/\s+(.*?) *;")
BRANCH = re.compile(r"(@\S+ )?BRA(\S*) (\S+, )?`\((\S+)\)")


class Kernel:
    def __init__(self, listing):
        self.name = listing.partition(":")[0]
        self.code, self.labels = [], {}
        for line in listing.splitlines():
            if line.endswith(":"):
                self.labels[line[:-1]] = len(self.code)
            elif instruction := INSTRUCTION.match(line):
                self.code.append(instruction[1])

    def successors(self, at):
        if not (branch := BRANCH.match(self.code[at])):
            return [at + 1]
        target = self.labels[branch[4]]
        return [target, at + 1] if any(branch.group(1, 2, 3)) else [target]

    def loops(self):
        """The longest first. A jump back from behind the kernel's end is no loop."""
        found = (
            range(target, at + 1)
            for at in range(len(self.code))
            for target in self.successors(at)
            if target <= at and "EXIT" not in self.code[target:at]
        )
        return sorted(found, key=len, reverse=True)

    def least_for_a_turn(self, needed):
        """On the shortest way round the main loop that takes in all that match `needed`.

        What an inner loop holds is not needed: those are for shuffles and for rare values.
        """
        main, *inner = self.loops()
        stops = [
            at
            for at in main
            if re.search(needed, self.code[at]) and not any(at in loop for loop in inner)
        ]
        if not stops:
            return math.inf
        return 1 + sum(self.distance(*leg) for leg in pairwise([main[0], *stops, main[-1]]))

    def distance(self, start, end):
        steps = {start: 0}
        for at in range(start, end):
            for following in self.successors(at) if at in steps else ():
                steps[following] = min(steps.get(following, math.inf), steps[at] + 1)
        return steps.get(end, math.inf)


def kernels_of(listing):
    return [Kernel(each) for each in re.split(r"^\.text\.", listing, flags=re.MULTILINE)[1:]]
