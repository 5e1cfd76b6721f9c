# R's answers for tests/test_analysis_*.py. From the repository root: Rscript tests/r/analyses.R
suppressPackageStartupMessages({
  library(car)
  library(lmtest)
  library(MASS)
  library(sandwich)
})

tight <- glm.control(epsilon = 1e-14, maxit = 200)
# glm's weights lag one step behind its estimates, so it is run again from its own answer.
exact_glm <- function(formula, family, data) {
  first <- glm(formula, family, data, control = tight)
  glm(formula, family, data, start = coef(first), control = tight)
}
exact_nb <- function(formula) glm.nb(formula, quine, control = glm.control(1e-12, 200))

cars_lm <- lm(dist ~ speed, cars)
mtcars_lm <- lm(mpg ~ wt + hp + qsec, mtcars)
prestige <- lm(prestige ~ education + income * type, Prestige)
breaks <- exact_glm(breaks ~ wool + tension, poisson, warpbreaks)
births <- exact_glm(low ~ age + lwt + smoke, binomial, birthwt)
volume <- exact_glm(Volume ~ Girth + Height, Gamma("log"), trees)
treated <- subset(Puromycin, state == "treated")

# Wald tests

by_term <- function(table, statistic) {
  table <- table[rownames(table) != "Residuals", ]
  list(term = rownames(table), df = table$Df, statistic = table[[statistic]], pvalue = table[[ncol(table)]])
}
last_row <- function(table, statistic) {
  list(statistic = table[[statistic]][2], df = table$Df[2], pvalue = table[[ncol(table)]][2])
}
empty_cell <- subset(warpbreaks, !(wool == "B" & tension == "M"))
wald <- list(
  prestige = by_term(Anova(prestige), "F value"),
  prestige_hc3 = by_term(Anova(prestige, vcov. = vcovHC(prestige, "HC3")), "F"),
  quine = by_term(Anova(exact_glm(Days ~ Eth * Age + Sex, poisson, quine), test = "Wald"), "Chisq"),
  empty_cell = by_term(suppressMessages(Anova(lm(breaks ~ wool * tension, empty_cell))), "F value"),
  collinear = by_term(suppressMessages(Anova(lm(mpg ~ wt + hp + I(2 * wt), mtcars))), "F value"),
  joint = last_row(linearHypothesis(mtcars_lm, c("hp = 0", "wt + qsec = -3")), "F"),
  joint_hc1 = last_row(
    linearHypothesis(mtcars_lm, c("hp = 0", "wt + qsec = -3"), vcov. = vcovHC(mtcars_lm, "HC1")), "F"
  ),
  joint_glm = last_row(linearHypothesis(births, c("age = 0", "smoke = 1")), "Chisq")
)

# Nested models

steps <- function(table, statistic) list(statistic = abs(table[[statistic]]), pvalue = table[[ncol(table)]])
each_of <- function(family, data, ...) lapply(list(...), exact_glm, family, data)
gaussians <- lapply(list(mpg ~ wt, mpg ~ wt + hp, mpg ~ wt + hp + qsec + drat), lm, mtcars)
counts <- list(breaks ~ wool, breaks ~ wool + tension, breaks ~ wool * tension)
nested <- function(fits, test) do.call(anova, c(fits, test = test))
small_nb <- exact_nb(Days ~ Eth)
large_nb <- exact_nb(Days ~ Eth + Age)
ratio <- 2 * c(logLik(large_nb) - logLik(small_nb))
compare <- list(
  gaussian = c(
    steps(nested(gaussians, "F"), "F"),
    list(aic = sapply(gaussians, AIC), bic = sapply(gaussians, BIC), deviance = sapply(gaussians, deviance))
  ),
  shuffled = steps(nested(gaussians[c(3, 1, 2)], "F"), "F"),
  poisson = steps(nested(lapply(counts, exact_glm, poisson, warpbreaks), "Chisq"), "Deviance"),
  quasi = steps(nested(lapply(counts, exact_glm, quasipoisson, warpbreaks), "F"), "F"),
  gamma = steps(nested(each_of(Gamma("log"), trees, Volume ~ Girth, Volume ~ Girth + Height), "F"), "F"),
  negative_binomial = list(statistic = c(NA, ratio), pvalue = c(NA, pchisq(ratio, 3, lower.tail = FALSE)))
)

# Profiles. confint interpolates between a few points, so the roots are found here.

ends <- function(estimates, errors, excess) {
  side <- function(sign) {
    sapply(seq_along(estimates), function(j) {
      range <- sort(estimates[j] + c(0, sign * 4 * errors[j]))
      uniroot(function(value) excess(j, value), range, tol = 1e-12 * errors[j])$root
    })
  }
  list(lower = side(-1), upper = side(1))
}
glm_ends <- function(fit) {
  x <- model.matrix(fit)
  ends(coef(fit), sqrt(diag(vcov(fit))), function(j, value) {
    held <- glm.fit(x[, -j], fit$y, offset = value * x[, j], family = family(fit), control = tight)
    (held$deviance - deviance(fit)) / summary(fit)$dispersion - qchisq(0.95, 1)
  })
}
nb <- exact_nb(Days ~ Eth + Sex)
nb_ends <- ends(coef(nb), sqrt(diag(vcov(nb))), function(j, value) {
  x <- model.matrix(nb)
  held <- glm.nb(quine$Days ~ 0 + x[, -j] + offset(value * x[, j]), control = glm.control(1e-12, 200))
  2 * c(logLik(nb) - logLik(held)) - qchisq(0.95, 1)
})
enzyme <- nls(
  rate ~ vmax * conc / (km + conc), treated, list(vmax = 200, km = 0.05), nls.control(tol = 1e-7)
)
enzyme_ends <- ends(coef(enzyme), sqrt(diag(vcov(enzyme))), function(j, value) {
  shape <- function(km) treated$conc / (km + treated$conc)
  rss <- if (j == 2) {
    deviance(lm(treated$rate ~ 0 + shape(value)))
  } else {
    optimize(function(km) sum((treated$rate - value * shape(km))^2), c(0, 1), tol = 1e-12)$objective
  }
  (rss - deviance(enzyme)) / sigma(enzyme)^2 - qt(0.975, df.residual(enzyme))^2
})
profile <- list(
  mtcars = list(lower = confint(mtcars_lm)[, 1], upper = confint(mtcars_lm)[, 2]),
  breaks = glm_ends(breaks), births = glm_ends(births), volume = glm_ends(volume),
  quine = nb_ends, enzyme = enzyme_ends
)

# Leave-one-out

held_out <- sapply(seq_len(nrow(warpbreaks)), function(i) {
  mean <- predict(exact_glm(formula(breaks), poisson, warpbreaks[-i, ]), warpbreaks[i, ], type = "response")
  poisson()$dev.resids(warpbreaks$breaks[i], mean, 1)
})
mean_and_error <- function(losses) c(mean(losses), sd(losses) / sqrt(length(losses)))
cross_validate <- list(
  mtcars = mean_and_error(rstandard(mtcars_lm, type = "predictive")^2),
  breaks = mean_and_error(held_out)
)

# Diagnostics

pair <- function(test) unname(c(test$statistic, test$p.value))
jarque_bera <- function(e) {
  z <- (e - mean(e)) / sqrt(mean((e - mean(e))^2))
  statistic <- length(e) * (mean(z^3)^2 / 6 + (mean(z^4) - 3)^2 / 24)
  c(statistic, pchisq(statistic, 2, lower.tail = FALSE))
}
influence_of <- function(fit) list(leverage = hatvalues(fit), cooks_distance = cooks.distance(fit))
checks <- function(fit) {
  tests <- list(
    breusch_pagan = pair(bptest(fit)),
    durbin_watson = pair(dwtest(fit, alternative = "two.sided", iterations = 200)),
    jarque_bera = jarque_bera(residuals(fit)),
    reset = pair(resettest(fit))
  )
  c(list(tests = tests), influence_of(fit))
}
weighted <- lm(mpg ~ wt + hp + qsec, mtcars, weights = cyl)
diagnose <- list(
  cars = checks(cars_lm),
  mtcars = c(checks(mtcars_lm), list(vif = vif(mtcars_lm))),
  prestige = checks(prestige),
  birth_weight = checks(lm(bwt ~ age + lwt + smoke, birthwt[order(birthwt$age), ])),
  weighted = c(influence_of(weighted), list(vif = vif(weighted))),
  births = c(influence_of(births), list(vif = vif(births))),
  volume = c(influence_of(volume), list(vif = vif(volume))),
  dispersion = sum(residuals(breaks, "pearson")^2) / df.residual(breaks)
)

answers <- list(
  wald = wald, compare = compare, profile = profile, cross_validate = cross_validate, diagnose = diagnose
)
json <- jsonlite::toJSON(answers, digits = I(12), auto_unbox = TRUE, na = "null", pretty = TRUE)
writeLines(json, "tests/r/analyses.json")
