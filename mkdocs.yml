# `make docs` builds the manual into build-docs. The hooks add the README, the navigation, and linked files outside docs/.
site_name: Treadle
site_dir: build-docs
hooks: [tools/site_hooks.py]
not_in_nav: /source/
plugins: [search]

# A link that leads to no page or heading fails the build.
strict: true
validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: readthedocs
  navigation_depth: 2

markdown_extensions:
  - toc:
      permalink: true
