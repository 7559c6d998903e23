name: kernel-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - jupyterlab
  - numpy
  - matplotlib-base
  - ipywidgets
  - pyopencl
  - pocl-cpu>=7
  - numba
  - ml_dtypes
  - scipy
  - pandas
  - nbval
  - pytorch=*=cpu_generic*  # optional, for PyTorch references; this build keeps OpenBLAS
  - pip
  - pip:
      - -e .[dev]
