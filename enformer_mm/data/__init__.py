"""DATA as one table of samples: layouts, classes, groups, splits, copies and the audit."""
