name: ktad-lite
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - pip
  # The rest comes from pip: conda-forge's Captum is too old.
  - pip:
      - --editable .[book,lab]
