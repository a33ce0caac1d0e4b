"""Dataset readers, one module or package per format. ``sb3_rvs.data.loading.READERS`` lists them."""
