site_name: tonga-optax
site_dir: build/site
strict: true
theme: readthedocs
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            merge_init_into_class: true
nav:
  - Optimizers: optimizers.md
  - Least squares and batches: batch.md
  - t-SNE: tsne.md
  - Analyzing embeddings: analysis.md
  - API reference: index.md
  - Algorithms: algorithms.md
  - Benchmarks: benchmarks.md
  - t-SNE quality: quality.md
  - The TONGA paper: paper.md
  - The study of t-SNE initialization: starts.md
  - Experiments: experiments.md
  - Devices and machines: distributed.md
  - Contributing: contributing.md
