"""Compare the converter with the perceiver, and print the verdict."""

import argparse

import modalign

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="scenes", help="A caption file or its folder.")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--out", help="The folder for the report and the models.")
parser.add_argument("--config", help="A YAML file with any other settings.")
arguments = parser.parse_args()

results = modalign.compare(arguments.data, seeds=arguments.seeds, out=arguments.out, config=arguments.config)
for name, method in results["methods"].items():
    print(f"{name:<18}{method[results['metric']]:6.1f}{method['parameters']:>12,} parameters")
print(results["verdict"])
print(f"Report: {results['folder']}/report.html")
