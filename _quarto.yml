# `make docs`. The site shows the notebooks' stored outputs, and runs nothing.
project:
  type: website
  output-dir: _docs
  render: [README.md, CHANGELOG.md, docs/*.md, "nbs/**/*.ipynb", "outputs/*/*.md"]
website:
  title: bayes_transfer
  sidebar:
    collapse-level: 1
    contents:
      - {href: README.md, text: Home}
      - nbs/index.ipynb
      - {section: Guides, contents: "nbs/guides/*.ipynb"}
      - {section: Chapters, contents: ["nbs/0*.ipynb", "nbs/1*.ipynb"]}
      - nbs/reference.ipynb
      - {section: Look-up, contents: "docs/*.md"}
      - CHANGELOG.md
      - {section: Source, contents: "nbs/*/*.ipynb"}
format:
  html: {toc: true}
execute:
  enabled: false
