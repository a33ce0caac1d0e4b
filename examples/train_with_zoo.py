"""Train and evaluate RvS-G with the unmodified RL Zoo. Arguments, such as `-n 2000`, are passed to rl_zoo3.train."""

import subprocess
import sys


def run_module(*arguments):
    print("python -m", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", *arguments], check=True)


run_module("rl_zoo3.train", "--algo", "rvs_g", *sys.argv[1:])  # RL Zoo's default environment is CartPole-v1.
run_module("rl_zoo3.enjoy", "--algo", "rvs_g", "-f", "logs", "--no-render")
