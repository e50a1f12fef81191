"""Runs a script on two ranks as busy cores may: a thread of gloo is late to let go of a tensor.

That thread then asks for the GIL as the script ends. If the interpreter is shutting down by then,
the process aborts with "terminate called without an active exception".
"""

import runpy
import sys
import threading
import time

import torch
from torch import distributed as dist

destroy_process_group, is_letting_go = dist.destroy_process_group, threading.Event()


class SlowToGo:
    def __del__(self, sleep=time.sleep):
        is_letting_go.set()
        while True:
            sleep(0.001)


def leave_a_tensor_with_gloo_and_destroy():
    aside, tensor = dist.new_group(), torch.zeros(1)
    if dist.get_rank() == 0:
        tensor.companion = SlowToGo()
        dist.all_reduce(tensor, async_op=True)
        del tensor
        dist.barrier(aside)  # only now can the all-reduce end, so gloo has the last reference
        is_letting_go.wait()
    else:
        dist.barrier(aside)
        dist.all_reduce(tensor)
    destroy_process_group()


if __name__ == "__main__":
    dist.destroy_process_group = leave_a_tensor_with_gloo_and_destroy
    runpy.run_path(sys.argv[1], run_name="__main__")
