import tyro

from experiments.learning.table import main

tyro.cli(main)
