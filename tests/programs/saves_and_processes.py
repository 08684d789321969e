"""A background save beside a fork, in a child process, and with a rank that dies."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import numpy as np
import torch
import torch.distributed as dist

import gradpipe.torch as gt
from gradpipe.saving import places
from gradpipe.saving.writer import notes

torch.set_num_threads(1)
FOLDER = sys.argv[2]
write_file = places.write_file


def slow_saver():
    model = gt.DynamicEmbedding(4)
    model.table.upsert([1], np.ones((1, 4)))
    checkpoints = gt.Checkpoints(FOLDER, model)
    checkpoints.save(1), checkpoints.restore()
    model.table.upsert([2], np.ones((1, 4)))
    places.write_file = lambda *arguments: (time.sleep(0.3), write_file(*arguments))
    return checkpoints


def exit_code(call):
    child = multiprocessing.get_context("fork").Process(target=call, daemon=True)
    child.start(), child.join(20)
    return child.exitcode


def a_child_restores():
    checkpoints = slow_saver()
    checkpoints.save(2, wait=False)
    assert exit_code(checkpoints.restore) == 0
    checkpoints.wait()
    assert checkpoints.steps == [1, 2]


def a_child_keeps_no_lock():
    def fork_and_die():
        checkpoints.save(2, wait=False)
        if not os.fork():
            os.closerange(0, 3)
            time.sleep(60)
        os.kill(os.getpid(), signal.SIGKILL)

    checkpoints = slow_saver()
    if not (trainer := os.fork()):
        fork_and_die()
    os.waitpid(trainer, 0)
    assert exit_code(lambda: checkpoints.save(3)) == 0


def a_child_fails():
    def full(*_):
        time.sleep(0.2)
        raise OSError("the disk is full")

    checkpoints = slow_saver()
    places.write_file = full
    assert exit_code(lambda: checkpoints.save(2, wait=False)) == 1


def one_rank():
    rank, delay = int(sys.argv[3]), sys.argv[4]
    notes._BEAT_SECONDS, notes._SILENCE_SECONDS = 0.1, 1.5
    dist.init_process_group("gloo", f"file://{FOLDER}/{delay}.meet", world_size=2, rank=rank)
    model = gt.DynamicEmbedding(4, table=gt.ShardedTable(4))
    model.table.upsert(range(100), np.ones((100, 4)))

    def held_up(path, pieces):
        if path.suffix == ".safetensors":
            time.sleep(3) if delay == "slow" else os.kill(os.getpid(), signal.SIGKILL)
        write_file(path, pieces)

    if rank:
        places.write_file = held_up
    gt.Checkpoints(f"{FOLDER}/{delay}", model).save(1, wait=False)


def a_rank_dies():
    """The first rank waits at exit for one that is only slow, and not for one that is dead."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    for delay, codes in (("slow", [0, 0]), ("dead", [1, -signal.SIGKILL])):
        commands = [[sys.executable, __file__, "one_rank", FOLDER, rank, delay] for rank in "01"]
        ranks = [subprocess.Popen(command, env=environment) for command in commands]
        assert [rank.wait(40) for rank in ranks] == codes
        assert gt.Checkpoints(f"{FOLDER}/{delay}", torch.nn.Module()).steps == [1] * (not codes[0])


globals()[sys.argv[1]]()
