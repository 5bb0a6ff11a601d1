format: jb-book
root: book/introduction
parts:
  - caption: Compressed sensing
    chapters:
      - file: book/mixer
      - file: notebooks/01_why_compression
      - file: notebooks/02_tuning_smaf
      - file: notebooks/03_selecting_barcodes
      - file: notebooks/04_titration
      - file: notebooks/05_composites
      - file: notebooks/06_cell_types
      - file: notebooks/07_better_decoders
  - caption: From images to cells
    chapters:
      - file: notebooks/08_codex_indexing
      - file: notebooks/09_segmentation
      - file: notebooks/10_spillover
      - file: notebooks/11_xshift
  - caption: Tissue architecture
    chapters:
      - file: notebooks/12_contacts
      - file: notebooks/13_niches
      - file: notebooks/14_staging
      - file: notebooks/15_disease_regions
  - caption: Beyond the papers
    chapters:
      - file: notebooks/16_compressed_spleen
      - file: notebooks/17_self_calibration
      - file: notebooks/18_decoding_images
  - caption: The mathematics of compressed sensing
    chapters:
      - file: notebooks/19_sparse_recovery
      - file: notebooks/20_solving_the_lasso
      - file: notebooks/21_pooling
  - caption: Using the book
    chapters:
      - file: book/running
      - file: book/own-data
      - file: book/teaching
      - file: book/reproduction
      - file: book/benchmarks
      - file: book/glossary
  - caption: Reference
    chapters:
      - file: book/commands
      - glob: book/reference/*
      - file: book/api
