"""Adapters for other libraries. Each imports its library, which `import suregrad` never does."""
