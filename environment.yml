name: cisi
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - -e .
