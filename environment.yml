# In a clone: conda env create -f environment.yml && conda activate mlsys-kit && mlsys-kit lab
name: mlsys-kit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pytorch>=2.11 # the CUDA build where there is a driver, and the CPU build elsewhere
  - numpy>=2.1
  - pandas>=2.2
  - matplotlib-base>=3.9
  - pillow>=10
  - ipywidgets>=7.7
  - pygraphviz>=2
  - typer>=0.15
  - tqdm>=4.66
  - jinja2>=3.1
  - msgspec>=0.19
  - numba>=0.62
  - llvmlite>=0.45
  - platformdirs>=4
  - filelock>=3.16
  - cloudpickle>=3
  - pymetis>=2025.1
  - pyelftools>=0.31
  # The labs, and grading them.
  - jupyterlab>=4.2
  - nbclient>=0.10
  - jupytext>=1.16
  - psutil>=5.9
  # The tests.
  - pytest>=8
  - hypothesis>=6.100
  - pip
  - pip:
      - -e . # also brings cuda-bindings, which this file cannot list since macOS has none
