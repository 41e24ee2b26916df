import sys

from modalign.cli import run

sys.exit(run())
