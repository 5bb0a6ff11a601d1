name: Book

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 75
    strategy:
      matrix:
        python: ["3.13", "3.14"]
    env:
      PYTHON: ${{ matrix.python }}
      CISI_CACHE: ${{ github.workspace }}/.downloads
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v4
        with:
          path: .downloads
          key: downloads-${{ hashFiles('cisi_helpers/datasets/real/downloads.py') }}
      - run: make data wheel-check
      - run: make test PEERS=1
      - if: matrix.python == '3.14'
        run: make lint book
      - if: matrix.python == '3.14'
        uses: actions/upload-pages-artifact@v3
        with:
          path: _build/html

  publish:
    if: github.event_name == 'push'
    needs: test
    runs-on: ubuntu-latest
    concurrency: pages
    permissions:
      pages: write
      id-token: write
      contents: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v4
      - uses: actions/download-artifact@v4
        with:
          name: github-pages
      - name: Publish the chapters that Colab opens, which install the package
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          tar -xf artifact.tar
          cd _sources
          git init -q -b colab
          git add notebooks
          git -c user.name=book -c user.email=book@users.noreply.github.com commit -qm "Chapters for Colab"
          git push -f "https://x-access-token:$GH_TOKEN@github.com/$GITHUB_REPOSITORY" colab
