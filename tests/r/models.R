# R's answers for tests/test_against_r.py. From the repository root: Rscript tests/r/models.R
suppressPackageStartupMessages({
  library(brglm2)
  library(lmtest)
  library(MASS)
  library(nlme)
  library(sandwich)
  library(statmod)
})

# The Python copies of these tables hold strings, whose levels are in the order of their bytes.
invisible(Sys.setlocale("LC_COLLATE", "C"))
sorted <- function(table) {
  table <- as.data.frame(table)
  table[] <- lapply(table, function(column) if (is.factor(column)) factor(as.character(column)) else column)
  table
}
warpbreaks <- sorted(warpbreaks)
Insurance <- sorted(Insurance)
ChickWeight <- sorted(ChickWeight)
treated <- subset(Puromycin, state == "treated")
ROWS <- c(1, 7, 12) # where bands are taken

# A step of zero length also ends glm, so it is restarted until its answer stands still.
exact_glm <- function(formula, family, data, start = NULL, w = NULL) {
  data$w <- if (is.null(w)) 1 else w
  for (round in 1:40) {
    fit <- glm(formula, family, data, w, start = start, control = glm.control(1e-13, 500))
    start <- replace(coef(fit), is.na(coef(fit)), 0)
  }
  fit
}

estimates <- function(table) {
  list(names = I(rownames(table)), params = I(table[, 1]), stderr = I(table[, 2]), pvalues = I(table[, 4]))
}
likelihood <- function(fit) list(loglik = c(logLik(fit)), aic = AIC(fit), bic = BIC(fit))
f_test <- function(value, df, dof) list(f_test = c(value, df, dof, pf(value, df, dof, lower.tail = FALSE)))
ends <- function(band) list(unname(band[, 2]), unname(band[, 3]))

of_lm <- function(fit, data, w = 1) {
  about <- summary(fit)
  band <- function(kind) ends(suppressWarnings(predict(fit, data[ROWS, ], interval = kind, weights = w)))
  limits <- confint(fit, level = 0.9)[!is.na(coef(fit)), , drop = FALSE]
  c(estimates(coef(about)), likelihood(fit), do.call(f_test, as.list(unname(about$fstatistic))), list(
    n_obs = nobs(fit), dof = df.residual(fit), deviance = deviance(fit), scale = about$sigma,
    null_deviance = deviance(fit) / (1 - about$r.squared),
    r2 = about$r.squared, adjusted_r2 = about$adj.r.squared,
    conf_int = list(I(limits[, 1]), I(limits[, 2])),
    confidence = band("confidence"), prediction = band("prediction")
  ))
}

of_glm <- function(fit, data = fit$data) {
  about <- summary(fit)
  is_known <- colnames(coef(about))[3] == "z value"
  at <- suppressWarnings(predict(fit, data[ROWS, ], se.fit = TRUE))
  half <- qt(0.975, if (is_known) Inf else df.residual(fit)) * at$se.fit
  sides <- lapply(c(-1, 1), function(sign) unname(family(fit)$linkinv(at$fit + sign * half)))
  c(estimates(coef(about)), likelihood(fit), list(
    n_obs = nobs(fit), dof = df.residual(fit), deviance = deviance(fit), null_deviance = fit$null.deviance,
    scale = sqrt(about$dispersion), r2 = 1 - deviance(fit) / fit$null.deviance,
    predict = unname(fitted(fit)[ROWS]), confidence = list(do.call(pmin, sides), do.call(pmax, sides))
  ))
}

# Least squares

mpg <- lm(mpg ~ wt + hp + qsec, mtcars)
weighted <- lm(mpg ~ wt + hp, mtcars, weights = carb)
answers <- list(
  lm = of_lm(mpg, mtcars),
  weighted = of_lm(weighted, mtcars, mtcars$carb[ROWS]),
  no_intercept = of_lm(lm(mpg ~ wt + qsec - 1, mtcars), mtcars),
  interaction = of_lm(lm(breaks ~ wool * tension, warpbreaks), warpbreaks),
  cell_means = of_lm(lm(breaks ~ tension - 1, warpbreaks), warpbreaks),
  missing = of_lm(lm(Ozone ~ Wind + Temp + Solar.R, airquality), airquality),
  collinear = of_lm(lm(mpg ~ wt + hp + I(wt + hp) + qsec, mtcars), mtcars),
  orthogonal = of_lm(lm(dist ~ poly(speed, 3), cars), cars)
)

# Generalized least squares: gls by ML has the likelihood, and by REML the usual errors.

serial <- function(method) {
  gls(Employed ~ GNP + Population, longley, corAR1(0.6, fixed = TRUE), varFixed(~Unemployed), method = method)
}
answers$gls <- c(estimates(summary(serial("REML"))$tTable), likelihood(serial("ML")), scale = serial("REML")$sigma)

# Families

low <- low ~ age + lwt + smoke
breaks <- breaks ~ wool + tension
volume <- Volume ~ Girth + Height
claims <- Claims ~ Group + Age + offset(log(Holders))
shares <- I(Menarche / Total) ~ Age
glms <- list(
  logit = exact_glm(low, binomial, birthwt),
  probit = exact_glm(low, binomial("probit"), birthwt),
  cloglog = exact_glm(low, binomial("cloglog"), birthwt),
  relative_risk = exact_glm(low ~ smoke + ui, binomial("log"), birthwt, c(-1, 0, 0)),
  trials = exact_glm(shares, binomial, menarche, w = menarche$Total),
  trials_probit = exact_glm(shares, binomial("probit"), menarche, w = menarche$Total),
  quasibinomial = exact_glm(shares, quasibinomial, menarche, w = menarche$Total),
  poisson = exact_glm(breaks, poisson, warpbreaks),
  poisson_sqrt = exact_glm(breaks, poisson("sqrt"), warpbreaks),
  poisson_identity = exact_glm(breaks, poisson("identity"), warpbreaks),
  poisson_weighted = exact_glm(carb ~ wt + hp, poisson, mtcars, w = mtcars$gear),
  poisson_no_intercept = exact_glm(carb ~ wt + hp - 1, poisson, mtcars),
  offset = exact_glm(claims, poisson, Insurance),
  quasipoisson = exact_glm(breaks, quasipoisson, warpbreaks),
  gamma = exact_glm(volume, Gamma("log"), trees),
  gamma_inverse = exact_glm(volume, Gamma, trees),
  gamma_identity = exact_glm(volume, Gamma("identity"), trees),
  gamma_weighted = exact_glm(mpg ~ wt + hp, Gamma("log"), mtcars, w = mtcars$carb),
  inverse_gaussian = exact_glm(volume, inverse.gaussian("log"), trees),
  inverse_squared = exact_glm(mpg ~ wt + hp, inverse.gaussian, mtcars),
  inverse_gaussian_weighted = exact_glm(mpg ~ wt + hp, inverse.gaussian("log"), mtcars, w = mtcars$carb),
  gaussian_log = exact_glm(volume, gaussian("log"), trees),
  tweedie = exact_glm(Days ~ Eth + Age, tweedie(1.5, 0), quine),
  tweedie_steep = exact_glm(volume, tweedie(2.5, 0), trees)
)
answers <- c(answers, lapply(glms, of_glm))

of_counts <- function(formula, data) {
  fit <- glm.nb(formula, data, control = glm.control(1e-13, 500))
  for (round in 1:10) {
    at_theta <- exact_glm(formula, negative.binomial(fit$theta), data)
    fit <- glm.nb(formula, data, start = coef(at_theta), init.theta = fit$theta, control = glm.control(1e-13, 500))
  }
  c(of_glm(fit, data), theta = fit$theta)
}
answers$negative_binomial <- of_counts(Days ~ Eth + Sex + Age, quine)
answers$negative_binomial_offset <- of_counts(Claims ~ Group + offset(log(Holders)), Insurance)
given <- exact_glm(Days ~ Eth + Age, negative.binomial(2), quine)
answers$given_theta <- c(
  estimates(coef(summary(given, dispersion = 1))), likelihood(given),
  deviance = deviance(given), null_deviance = given$null.deviance
)

of_firth <- function(formula, link, data, w = 1) {
  data$w <- w
  fit <- glm(formula, binomial(link), data, w, method = "brglmFit", type = "MPL_Jeffreys", epsilon = 1e-11, maxit = 5000, slowit = 0.5)
  c(estimates(coef(summary(fit))), likelihood(fit), list(deviance = deviance(fit), predict = unname(fitted(fit)[ROWS])))
}
answers$firth <- of_firth(low, "logit", birthwt)
answers$firth_probit <- of_firth(low, "probit", birthwt)
answers$firth_trials <- of_firth(shares, "cloglog", menarche, menarche$Total)
answers$firth_separated <- of_firth(am ~ wt + gear, "logit", mtcars)

# Box-Cox: the root of the profile likelihood's slope, which a complex step gives exactly.

box_cox <- function(y, lambda) (y^lambda - 1) / lambda
of_box_cox <- function(formula, data, w = rep(1, nrow(data))) {
  y <- data[[all.vars(formula)[1]]]
  data$w <- w
  at <- function(z) lm(update(formula, z ~ .), cbind(data, z = z), weights = w)
  slope <- function(lambda) {
    z <- box_cox(y, lambda + 1e-20i)
    left <- residuals(at(Re(z)))
    sum(log(y)) - length(y) * sum(w * left * Im(z) * 1e20) / sum(w * left^2)
  }
  lambda <- uniroot(slope, c(-1.9, 2), tol = 1e-14)$root
  found <- of_lm(at(box_cox(y, lambda)), data, w[ROWS])
  restored <- function(band) lapply(band, function(z) (1 + lambda * z)^(1 / lambda))
  loglik <- found$loglik + (lambda - 1) * sum(log(y))
  count <- length(found$params) + 2
  c(found[c("names", "params", "stderr", "scale", "r2")], list(
    lambda = lambda, loglik = loglik, aic = 2 * count - 2 * loglik, bic = log(length(y)) * count - 2 * loglik,
    predict = restored(list(Reduce(`+`, found$confidence) / 2))[[1]],
    confidence = restored(found$confidence), prediction = restored(found$prediction)
  ))
}
answers$box_cox <- of_box_cox(volume, trees)
answers$box_cox_weighted <- of_box_cox(mpg ~ wt + hp, mtcars, mtcars$carb)

# Nonlinear least squares

enzyme <- nls(
  rate ~ SSmicmen(conc, vmax, km), treated, c(vmax = 200, km = 0.1),
  control = nls.control(tol = 1e-8, minFactor = 1e-12)
)
at <- predict(enzyme, treated[ROWS, ])
variance <- rowSums(attr(at, "gradient") %*% vcov(enzyme) * attr(at, "gradient"))
around <- function(variance) lapply(c(-1, 1), function(sign) c(at) + sign * qt(0.975, 10) * sqrt(variance))
answers$nls <- c(estimates(coef(summary(enzyme))), likelihood(enzyme), list(
  deviance = deviance(enzyme), scale = sigma(enzyme), dof = df.residual(enzyme),
  confidence = around(variance), prediction = around(variance + sigma(enzyme)^2)
))

# Sandwiches

of_sandwich <- function(fit, covariance, dof) {
  found <- estimates(unclass(coeftest(fit, covariance, dof)))
  slopes <- coef(fit)[-1]
  wald <- c(slopes %*% solve(covariance[-1, -1], slopes)) / length(slopes)
  c(found, if (inherits(fit, "lm")) f_test(wald, length(slopes), dof))
}
sandwiches <- function(fit, dof, clusters) {
  lags <- floor(4 * (nobs(fit) / 100)^(2 / 9))
  kinds <- c(HC0 = "HC0", HC1 = "HC1", if (inherits(fit, "lm")) c(HC2 = "HC2", HC3 = "HC3"))
  robust <- function(kind) if (inherits(fit, "lm")) vcovHC(fit, kind) else sandwich(fit, adjust = kind == "HC1")
  c(lapply(kinds, function(kind) of_sandwich(fit, robust(kind), dof)), list(
    HAC = of_sandwich(fit, NeweyWest(fit, lag = lags, prewhite = FALSE, adjust = FALSE), dof),
    cluster = of_sandwich(fit, vcovCL(fit, clusters, type = "HC1"), length(unique(clusters)) - 1)
  ))
}
in_turn <- function(fit) (seq_len(nobs(fit)) - 1) %% 7
fits <- c(
  list(lm = mpg, weighted = weighted, nls = enzyme),
  glms[c("logit", "probit", "trials", "offset", "gamma", "inverse_squared", "tweedie")]
)
answers$sandwiches <- lapply(fits, function(fit) {
  is_known <- inherits(fit, "glm") && family(fit)$family %in% c("binomial", "poisson")
  sandwiches(fit, if (is_known) Inf else df.residual(fit), in_turn(fit))
})
chicks <- lm(weight ~ Time + Diet, ChickWeight)
answers$chicks <- of_sandwich(chicks, vcovCL(chicks, ChickWeight$Chick, type = "HC1"), 49)

json <- jsonlite::toJSON(answers, digits = I(11), auto_unbox = TRUE, na = "string", pretty = TRUE)
writeLines(gsub('"(NA|NaN)"', "null", gsub('"Inf"', "1e999", json)), "tests/r/models.json")
