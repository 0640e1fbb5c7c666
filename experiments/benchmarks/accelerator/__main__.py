from experiments.benchmarks.accelerator import main

main()
