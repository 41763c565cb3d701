site_name: remat_opt
site_description: Fit a computation in a RAM budget at the least cost, with a proof of how good the plan is.
strict: true
exclude_docs: "*.py"
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/argument_lists.py]
            allow_inspection: false
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Start here: index.md
  - Training a model:
      - PyTorch: pytorch.md
      - Wide layers, losses and gradients: pytorch-memory.md
      - A model larger than the device: pytorch-state.md
      - Tracing: pytorch-traced.md
      - Paging activations: pytorch-paging.md
      - Keras and TensorFlow: tensorflow.md
  - Modelling:
      - A first plan: first-plan.md
      - Choosing a method: methods.md
      - Constraints: constraints.md
      - Weights and optimizer state: stored.md
      - The adaptive model: formulations/adaptive.md
      - Checkmate: formulations/checkmate.md
      - LP rounding: formulations/rounding.md
      - Your own formulation: formulations/custom.md
      - Bounds, duals and exports: formulations/results.md
      - Solvers: solvers.md
      - Every budget at once: front.md
      - Sweeps and plots: sweeps.md
      - Comparing formulations: bench.md
  - Edge devices:
      - Running on a small device: edge.md
      - TFLite Micro: tflite.md
      - ONNX: onnx.md
      - The C header: header.md
      - Paging: formulations/offload.md
      - Addresses: addresses.md
  - Reference:
      - Terms: glossary.md
      - File formats: files.md
      - Public names and errors: api.md
      - Functions and classes: reference.md
      - Benchmarks: benchmarks.md
  - Contributing:
      - Architecture: architecture.md
      - How a PyTorch step runs: pytorch-internals.md
