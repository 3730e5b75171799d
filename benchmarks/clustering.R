# Rscript clustering.R GROUPS MODEL TOLERANCE FILE...
# For each file of continuous traits, prints the seconds and log-likelihood of daisy, hclust and
# mclust's EM, and writes the groups to FILE.groups. A tolerance of 0 keeps mclust's own.
suppressMessages({library(cluster); library(mclust)})
args <- commandArgs(TRUE)
tolerance <- as.numeric(args[3])
control <- if (tolerance > 0) emControl(tol = c(tolerance, 1e-8)) else emControl()
for (file in args[-(1:3)]) {
  traits <- read.csv(file)
  seconds <- system.time({
    ward <- cutree(hclust(daisy(traits, "gower"), "ward.D"), as.integer(args[1]))
    fit <- me(data = as.matrix(traits), modelName = args[2], z = unmap(ward), control = control)
    groups <- max.col(fit$z, "first")
  })[["elapsed"]]
  writeLines(as.character(groups), paste0(file, ".groups"))
  cat(seconds, if (is.na(fit$loglik)) "nan" else sprintf("%.8f", fit$loglik), "\n")
}
