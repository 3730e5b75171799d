# Writes emmeans.json. Made with R 4.2.2, emmeans 1.8.4, lmerTest 3.1.3, pbkrtest 0.5.2, glmmTMB 1.1.5.
suppressMessages({library(lmerTest); library(emmeans); library(glmmTMB); library(survival)})
d <- transform(lme4::Arabidopsis, nutrient = factor(nutrient), x = 2 + sin(seq_along(gen)))
d$status <- factor(as.character(d$status))
m <- lmer(log(total.fruits + 1) ~ reg + nutrient * status + amd * x + (1|popu) + (1|gen), d,
          control = lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10)))
g <- glmmTMB(total.fruits ~ reg + nutrient * status + amd * x + (1|gen), d, family = nbinom2)
w <- survreg(Surv(time, status) ~ age + sex + disease, kidney)
means <- function(model, spec, ...) emmeans(model, spec, lmer.df = "satterthwaite", ...)
table <- function(x, ...) {
  s <- as.data.frame(summary(x, infer = TRUE, ...))
  s[vapply(s, is.numeric, TRUE)]
}
profiled <- update(m, . ~ nutrient + x + (1|gen), REML = FALSE)
out <- list(
  status = table(means(m, "status")),
  cells = table(means(m, ~ status * nutrient, at = list(x = 3))),
  proportional = table(means(m, "status", weights = "outer")),
  kenward_roger = table(emmeans(m, "reg", lmer.df = "kenward-roger")),
  by = table(pairs(means(m, ~ status | nutrient))),
  dunnett = table(contrast(means(m, "status"), "trt.vs.ctrl"), adjust = "mvt"),
  counts = table(emmeans(g, "status", type = "response", df = Inf)),
  ratios = table(pairs(emmeans(g, "status", type = "response", df = Inf))),
  type3 = as.data.frame(anova(m)),
  type3_kenward_roger = as.data.frame(anova(m, ddf = "Kenward-Roger")),
  profile = as.data.frame(confint(profiled, quiet = TRUE, devtol = 1e-6)),
  survreg = as.data.frame(summary(w)$table))
for (adjust in c("tukey", "bonferroni", "sidak", "scheffe", "holm", "fdr", "none"))
  out[[adjust]] <- table(pairs(means(m, ~ status * nutrient)), adjust = adjust)
rows <- function(t) paste0("[", apply(signif(as.matrix(t), 7), 1, paste, collapse = ", "), "]", collapse = ",\n  ")
text <- paste0('"', names(out), '": [\n  ', vapply(out, rows, ""), "]", collapse = ",\n")
writeLines(gsub("Inf", "Infinity", paste0("{", text, "}")), "emmeans.json")
